import numpy as np
import pytest
import SimpleITK as sitk
import torch
from safetensors.torch import save_file

import sctnode
from sctnode.config.errors import SctError
from sctnode.conversion.generator import Generator
from sctnode.conversion.grid import image_like
from sctnode.conversion.inspection import inspect
from sctnode.conversion.model_file import SHIPPED_MODEL, load_model
from sctnode.conversion.result_checks import measure_skull
from sctnode.evaluation.image_error import image_error
from support import voxels


@pytest.fixture(scope="module")
def coronal(head):
    return head[:, 120:121, :]


def test_the_shipped_model_meets_its_validation_limits(data):
    errors = []
    for case in sorted((data / "paired-slices" / "val").iterdir()):
        mr, ct, mask = (sitk.ReadImage(case / f"{name}.nii.gz") for name in ("mr", "ct", "mask"))
        errors.append(image_error(voxels(ct), voxels(sctnode.synthesize(mr)), voxels(mask)))
    body_hu, bone_hu = np.mean(errors, axis=0)
    assert len(errors) == 54
    assert body_hu <= 72
    assert bone_hu <= 240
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


def test_the_fast_path_agrees_with_the_plain_network(coronal):
    mr = torch.from_numpy(voxels(coronal)[None, :, 0][None].astype(np.float32)) / 500
    network, _ = load_model(SHIPPED_MODEL)
    with torch.inference_mode():
        plain = network(mr)[0]
        network.fold_normalisation()
        assert (network(mr)[0] - plain).abs().max() < 0.5
        assert (network.channels_last().bfloat16()(mr.bfloat16())[0] - plain).abs().mean() < 4


def test_a_damaged_or_newer_model_is_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(SHIPPED_MODEL.read_bytes()[:-100])
    with pytest.raises(SctError, match="not a readable"):
        Generator(path)
    save_file({}, path, metadata={"sctnode": '{"format_version": 2}'})
    with pytest.raises(SctError, match="format 2; expected 1"):
        Generator(path)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_gpu_is_chosen_and_agrees_with_the_cpu(head):
    gpu, cpu = Generator(), Generator(device=torch.device("cpu"))
    assert gpu.device.type == "cuda"
    assert np.abs(voxels(gpu.generate(head)) - voxels(cpu.generate(head))).mean() < 2
