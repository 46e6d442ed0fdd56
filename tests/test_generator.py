from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.stats import spearmanr

import sctnode
from accuracy import agreement
from sctnode.comparison.image_error import image_error
from sctnode.config.errors import SctError
from sctnode.conversion.checks.result import measure_skull
from sctnode.conversion.network.generator import Generator
from sctnode.conversion.network.hardware import for_each
from sctnode.conversion.network.model_file import SHIPPED_MODEL, load_model
from sctnode.conversion.network.planes import predict_planes
from sctnode.conversion.network.slice_network import SliceOutput
from sctnode.conversion.selection.inspection import inspect
from sctnode.imaging.grid import image_like
from sctnode.imaging.head import standard_image
from sctnode.imaging.network_input import blank_voxels
from support import voxels


@pytest.fixture(scope="module")
def coronal(head):
    return head[:, 120:121, :]


@pytest.fixture(scope="module")
def validation(data):
    cases = []
    for case in sorted((data / "paired-slices" / "val").iterdir()):
        mr, ct, mask = (sitk.ReadImage(case / f"{name}.nii.gz") for name in ("mr", "ct", "mask"))
        ct, mask, sct, uncertainty = map(
            voxels, (ct, mask, *sctnode.synthesize_with_uncertainty(mr))
        )
        cases.append(SimpleNamespace(ct=ct, mask=mask, sct=sct, uncertainty=uncertainty))
    return cases


def test_the_shipped_model_meets_its_validation_limits(validation):
    body_hu, bone_hu = np.mean([image_error(c.ct, c.sct, c.mask) for c in validation], axis=0)
    assert len(validation) == 54
    assert body_hu <= 64
    assert bone_hu <= 205
    assert SHIPPED_MODEL.stat().st_size <= 25e6


def test_a_real_head_gets_a_closed_skull_in_clean_air_on_its_own_grid(real_mr):
    mr = inspect([real_mr("philips-t1")]).scans[0].read_image()
    sct = sctnode.synthesize(mr)
    assert sct.IsSameImageGeometryAs(mr)
    axial = sitk.DICOMOrient(sct, "LPS")
    skull = measure_skull(axial)
    assert skull.closed_percent > 99.5
    assert 20 < skull.brain_hu < 45
    away = voxels(sitk.SignedMaurerDistanceMap(axial > -500, squaredDistance=False)) > 8
    outside = voxels(sitk.BinaryFillhole(axial > -500)) == 0
    assert np.mean(voxels(axial)[away & outside] == -1000) > 0.999


@pytest.mark.parametrize(("gain", "offset"), [(1e-6, 0), (1e6, 0), (0.01, -3)])
def test_the_intensity_scale_does_not_matter(coronal, gain, offset):
    rescaled = sitk.Cast(coronal, sitk.sitkFloat32) * gain + offset
    difference = voxels(sctnode.synthesize(rescaled)) - voxels(sctnode.synthesize(coronal))
    assert np.abs(difference).mean() < 1


@pytest.mark.parametrize("order", ["RAS", "PIR", "SLA"])
def test_the_order_of_the_axes_does_not_matter(coronal, order):
    turned = sctnode.synthesize(sitk.DICOMOrient(coronal, order))
    expected = voxels(sctnode.synthesize(coronal))
    assert (expected > 300).sum() > 1000
    np.testing.assert_allclose(voxels(sitk.DICOMOrient(turned, "LPS")), expected, atol=0.5)


def test_a_fine_thick_oblique_slice_gives_the_same_skull(coronal):
    fine = sitk.Expand(coronal, (3, 1, 3))
    fine.SetSpacing((1 / 3, 5, 1 / 3))
    fine.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.2, 0.1, 0.1).GetMatrix())
    bone = voxels(sctnode.synthesize(fine))[1::3, :, 1::3] > 300
    expected = voxels(sctnode.synthesize(coronal)) > 300
    assert 2 * (bone & expected).sum() / (bone.sum() + expected.sum()) > 0.85


def test_no_slice_of_a_thin_slab_is_lost(head):
    slab = head[:, 120:123, :]
    slab.SetSpacing((1, 0.5, 1))
    assert ((voxels(sctnode.synthesize(slab)) > 300).sum(axis=(0, 2)) > 1000).all()


def test_padding_with_nan_counts_as_air(coronal):
    padded = voxels(coronal).astype(np.float32)
    padded[:, :, :4] = np.nan
    sct = voxels(sctnode.synthesize(image_like(padded, coronal)))
    assert np.isfinite(sct).all()
    assert (sct[:, :, :4] == -1000).all()


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (sitk.Image(64, 64, 64, sitk.sitkInt16), "blank"),
        (sitk.Image(64, 64, sitk.sitkInt16), "2 dimensions"),
        (sitk.Image(900, 8, 8, sitk.sitkInt16), "spans 900 mm"),
        (sitk.Image([8, 8, 8], sitk.sitkVectorUInt8, 3), "several values"),
    ],
)
def test_what_is_no_mr_volume_is_refused(image, cause):
    with pytest.raises(SctError, match=cause):
        sctnode.synthesize(image)


class PassesThrough:
    """Stands in for the network. It gives each pixel's signal as its HU and as its gap logit."""

    surgery_head = True

    def __call__(self, mr, uncertainty):
        marks = torch.cat([mr, -mr], dim=1)[..., ::2, ::2] / 5000
        return SliceOutput(mr, torch.full_like(mr, 500), None, marks)


@given(st.tuples(*[st.integers(5, 14)] * 3), st.sampled_from([None, 0, 1, 2]))
def test_the_votes_put_every_voxel_back_in_its_place(shape, slab_plane):
    z, y, x = torch.meshgrid(*(torch.arange(float(side)) for side in shape), indexing="ij")
    ramp = 1 + z + 20 * y + 400 * x
    hu, uncertainty, gap, implant = predict_planes(PassesThrough(), ramp, slab_plane, True)
    torch.testing.assert_close(hu[:-1, :-1, :-1], ramp[:-1, :-1, :-1])
    assert (uncertainty[:-1, :-1, :-1] == 500).all()
    assert gap.shape == implant.shape == shape
    torch.testing.assert_close(gap[::2, ::2, ::2], (ramp[::2, ::2, ::2] / 5000).sigmoid())


def test_the_result_does_not_depend_on_the_batch(head):
    vertex = torch.from_numpy(voxels(standard_image(head))[-90::2, ::2, ::2].copy())
    network = load_model(SHIPPED_MODEL).network
    with torch.inference_mode():
        one, many = (predict_planes(network, vertex, batch=batch)[0] for batch in (1, 64))
    assert (one > 300).sum() > 1000
    assert (one - many).abs().max() < 0.5


def test_nothing_is_drawn_in_blank_slices_or_beyond_a_cut(head):
    mr = voxels(head).astype(np.float32)
    z, y, _ = np.indices(mr.shape, sparse=True)
    blank = np.broadcast_to((z < 40 + 0.3 * y) | (np.abs(z - 150) < 4), mr.shape)
    sct = voxels(sctnode.synthesize(image_like(np.where(blank, 0, mr + 1), head)))
    assert (sct[ndimage.binary_erosion(blank, iterations=2)] == -1000).all()
    assert np.median(sct[(mr > np.percentile(mr, 80)) & ~blank]) > -100


def test_a_thick_skull_without_any_signal_is_not_taken_for_blank():
    radius_mm = np.linalg.norm(np.indices((120,) * 3) - 60, axis=0)
    skull = (radius_mm > 38) & (radius_mm < 50)
    mr = sitk.GetImageFromArray(((radius_mm < 55) & ~skull).astype(np.float32))
    blank = blank_voxels(mr, mr)
    assert not blank[skull].any()
    assert blank[radius_mm > 80].all()


def test_the_fast_path_agrees_with_the_plain_network(coronal):
    mr = torch.from_numpy(voxels(coronal)[None, :, 0][None].astype(np.float32)) / 500
    network = load_model(SHIPPED_MODEL).network
    with torch.inference_mode():
        plain = network(mr)[0]
        network.fold_normalisation()
        assert (network(mr)[0] - plain).abs().max() < 0.5
        assert (network.channels_last().bfloat16()(mr.bfloat16())[0] - plain).abs().mean() < 4


def test_the_uncertainty_ranks_the_real_errors(validation):
    body = [(c.mask > 0) & (c.ct > -200) for c in validation]
    uncertainty = np.concatenate(
        [c.uncertainty[inside] for c, inside in zip(validation, body, strict=True)]
    )
    error = np.concatenate(
        [np.abs(c.sct - c.ct)[inside] for c, inside in zip(validation, body, strict=True)]
    )
    assert spearmanr(uncertainty, error).statistic > 0.65
    assert 0.7 < uncertainty.mean() / error.mean() < 1.5


def test_asking_for_the_uncertainty_leaves_the_ct_as_it_is(coronal):
    sct, uncertainty = sctnode.synthesize_with_uncertainty(coronal)
    assert uncertainty.IsSameImageGeometryAs(coronal)
    np.testing.assert_array_equal(voxels(sct), voxels(sctnode.synthesize(coronal)))


def test_the_sequences_of_a_patient_kept_out_of_training_agree(data):
    found = dict(agreement(data / "whole-heads" / "glioblastoma", None, ["t2", "flair"]))
    assert found["t2"].mean_hu <= 70
    assert found["t2"].bone_dice >= 0.88
    assert found["flair"].mean_hu <= 90
    assert found["flair"].bone_dice >= 0.82


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_gpu_is_chosen_and_agrees_with_the_cpu(head):
    gpu, cpu = Generator(), Generator(device=torch.device("cpu"))
    assert gpu.device.type == "cuda"
    head = standard_image(head)
    assert np.abs(voxels(gpu.generate(head).hu) - voxels(cpu.generate(head).hu)).mean() < 2


@pytest.mark.parametrize("device", ["cuda:99", "meta"])
def test_a_gpu_that_fails_at_the_start_or_in_use_gives_way_to_the_cpu(device, head, caplog):
    slab = standard_image(head[:, :, 150:151])
    generator = Generator(device=torch.device(device))
    expected = Generator(device=torch.device("cpu")).generate(slab).hu
    np.testing.assert_array_equal(voxels(generator.generate(slab).hu), voxels(expected))
    assert "as the GPU failed" in generator.hardware
    assert "as the GPU failed" in caplog.text


def test_cores_that_take_whole_items_leave_other_work_its_threads():
    before, seen = torch.get_num_threads(), {}
    torch.set_num_threads(3)
    try:
        for_each(lambda n: seen.update({n: torch.get_num_threads()}), range(9), torch.device("cpu"))
        assert seen == dict.fromkeys(range(9), 1)
        assert ThreadPoolExecutor().submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
