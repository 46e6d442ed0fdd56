import json
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from damage import Subject
from sctnode.config.errors import SctError
from sctnode.config.settings import CtSettings, SiteSettings
from sctnode.conversion.checks.agreement import bone_dice
from sctnode.conversion.lookup import atlas
from sctnode.conversion.lookup.atlas import Region, Tissue
from sctnode.conversion.lookup.converter import LIBRARY_FILE, LookupConverter
from sctnode.conversion.lookup.markov import likeliest_tissues
from sctnode.conversion.lookup.segmentation import Segmentation, segment
from sctnode.conversion.lookup.t2 import align_t2, check_t2
from sctnode.conversion.lookup.tables import KERNEL, NO_T2, SHAPE, look_up, smooth
from sctnode.conversion.methods import Methods
from sctnode.conversion.pipeline import Pipeline
from sctnode.conversion.selection.inspection import inspect
from sctnode.imaging import grid
from sctnode.imaging.head import has_data, standard_image
from sctnode.training.data import prepare
from sctnode.training.lookup.binning import filled, fit_tables, tally
from sctnode.training.simulation.demo_head import TISSUE_MAP, write_mr_series
from sctnode.training.simulation.tissues import Tissue as Simulated
from site_data import moved, rigid, save_patient, simulated
from support import dciodvfy_errors, read_ct, sctnode, voxels

LOOKUP = SiteSettings(ct=CtSettings(method="lookup"))
T2_HEADER = {"SeriesNumber": 2, "ScanningSequence": "SE", "RepetitionTime": 3000, "EchoTime": 100}


@pytest.fixture(scope="module")
def t2():
    """The patient has moved between the scans."""
    return moved(simulated("T2")[:, :, ::2], rigid((4, -2, 3), (3, -4, 2)))


@pytest.fixture(scope="module")
def study(tmp_path_factory, t2):
    folder = tmp_path_factory.mktemp("study")
    write_mr_series(simulated("T1")[:, :, ::2], folder / "t1")
    write_mr_series(t2, folder / "t2", **T2_HEADER)
    return folder


def block(tissue, t1, t2=None, shape=(12, 12, 30)):
    units = np.array([np.full(shape, value, np.float32) for value in (t1, t2) if value is not None])
    labels = (np.full(shape, label, np.uint8) for label in (tissue, Region.REST))
    return Segmentation(units, *labels, np.ones(shape, bool))


def test_the_atlas_has_its_regions_where_their_names_say():
    regions, prior = atlas.load_regions()[0].numpy(), atlas.load_prior().numpy()
    centres = {
        r: np.argwhere(regions == r).mean(axis=0)[::-1] * atlas.VOXEL_MM + atlas.LOWEST_MM
        for r in Region
    }
    assert all(abs(x) < 0.5 for x, _, _ in centres.values())
    downwards = Region.FRONTAL_SINUS, Region.EYES, Region.NOSE, Region.TEETH
    assert (np.diff([centres[region][2] for region in downwards]) < 0).all()
    backwards = Region.EYES, Region.MIDDLE_FOSSA, Region.ANTERIOR_BRAINSTEM, Region.POSTERIOR_FOSSA
    assert (np.diff([centres[region][1] for region in backwards]) > 0).all()
    assert prior[Tissue.SKIN][regions == Region.EYES].mean() > 0.6
    np.testing.assert_allclose(prior.sum(axis=0), 1, atol=1e-5)


def test_a_turned_and_shaded_head_gets_its_tissues_and_its_white_matter_at_1500_and_300():
    truth = sitk.ReadImage(TISSUE_MAP)
    turn = rigid((10, 15, -40), (0, 0, 0))
    shading = np.exp(np.linspace(-0.3, 0.3, truth.GetHeight(), dtype=np.float32))[:, None]
    t1, t2 = (
        standard_image(grid.image_like(voxels(simulated(name)) * shading, truth))
        for name in ("T1", "T2")
    )
    head, truth = segment(moved(t1, turn), moved(t2, turn)), voxels(truth)
    for ours, theirs, least in (
        (Tissue.WHITE_MATTER, [Simulated.WHITE_MATTER], 0.8),
        (Tissue.GREY_MATTER, [Simulated.GREY_MATTER], 0.7),
        (Tissue.BONE, [Simulated.COMPACT_BONE, Simulated.SPONGY_BONE], 0.72),
    ):
        pair = head.tissues == ours, np.isin(truth, theirs)
        assert bone_dice(*(1000 * (mask & head.above_palate) for mask in pair)) > least
    white = head.units[:, head.tissues == Tissue.WHITE_MATTER]
    assert np.median(white, axis=1) == pytest.approx([1500, 300], rel=1e-3)
    front, back = np.array_split(
        np.where(truth == Simulated.WHITE_MATTER, head.units[0], np.nan), 2, 1
    )
    assert np.nanmedian(front) == pytest.approx(np.nanmedian(back), rel=0.06)
    assert set(np.unique(head.regions)) == set(Region)


@pytest.mark.parametrize(("hollow_mm", "outer_mm"), [(0, 25), (72, 80)])
def test_a_ball_is_refused_by_name(hollow_mm, outer_mm):
    radius_mm = np.linalg.norm(np.indices((2 * outer_mm + 10,) * 3) - outer_mm - 5, axis=0)
    ball = ((radius_mm >= hollow_mm) & (radius_mm < outer_mm)).astype(np.float32)
    with pytest.raises(SctError, match="no white matter"):
        LookupConverter().generate(standard_image(sitk.GetImageFromArray(ball)))


def test_neighbours_outvote_a_weak_voxel_but_not_a_sure_one():
    evidence = torch.zeros(len(Tissue), 5, 5, 9)
    evidence[Tissue.SKIN], evidence[Tissue.BONE] = 1, 0.1
    evidence[Tissue.BONE, 2, 2, 2], evidence[Tissue.BONE, 2, 2, 6] = 2, 50
    assert (likeliest_tissues(evidence) == Tissue.BONE).nonzero().tolist() == [[2, 2, 6]]


def test_the_labels_do_not_depend_on_which_way_the_head_is_cut_into_slabs():
    evidence = torch.rand(len(Tissue), 70, 8, 9, generator=torch.Generator().manual_seed(0))
    turned = likeliest_tissues(evidence.transpose(1, 3)).transpose(0, 2)
    assert (likeliest_tissues(evidence) == turned).all()


def test_a_bin_is_the_mean_hu_of_the_eroded_tissue():
    head, ct = block(Tissue.BONE, 205, 47), np.full((12, 12, 30), 900.0)
    head.tissues[..., 20:], ct[..., 19:] = Tissue.SKIN, 0  # the last layer of bone is mixed
    ct[:6, :, :19] = 1100
    counts, sums = tally(head, ct, np.ones(ct.shape, bool))[:, Tissue.BONE, Region.REST]
    assert np.argwhere(counts).tolist() == [[20, 4], [20, NO_T2]]
    assert (counts[20, 4], sums[20, 4] / counts[20, 4]) == (12 * 12 * 19, 1000)


@given(st.lists(st.tuples(st.integers(0, 399), st.integers(1, 500)), min_size=1, max_size=8))
def test_an_empty_bin_takes_its_value_from_others_and_never_zero(entries):
    table = np.zeros((2, 400))
    for place, count in entries:
        table[:, place] += count, count * (500 + place)
    hu, places = filled(table), [place for place, _ in entries]
    assert 499.9 + min(places) < hu.min() <= hu.max() < 500.1 + max(places)
    np.testing.assert_allclose(hu[table[0] >= 100], 500 + np.flatnonzero(table[0] >= 100))


def test_real_voxels_set_the_level_and_simulated_ones_only_the_change_with_t2():
    real, made = np.zeros((2, 2, *SHAPE))
    real[:, :, Region.REST, 30, NO_T2] = [[2000], [2000 * 800]]
    made[:, :, Region.REST, 30, 5] = [[1000], [1000 * 500]]
    made[:, :, Region.REST, 30, 50] = [[1000], [1000 * 100]]
    hu, origins = fit_tables(real, made)
    assert hu[Tissue.BONE, Region.REST, 30, [NO_T2, 5, 50]].tolist() == [800, 1000, 600]
    assert len(origins) == 66
    assert (hu[Tissue.AIR] == -1000).all()
    assert {(o["t1"], o["t2"]) for o in origins} == {
        ("fixed", "fixed"),
        ("real", "simulated"),
        ("real, all regions", "simulated, all regions"),
    }


def test_tables_blend_where_regions_meet_and_a_missing_t2_takes_the_t1_table():
    tables, head = np.zeros(SHAPE, np.int16), block(Tissue.BONE, 300, 100)
    tables[Tissue.BONE, Region.REST, 30, 10], tables[Tissue.BONE, Region.NOSE, 30, 10] = 1000, 300
    tables[..., NO_T2] = 777
    head.regions[..., 15:], head.units[1, 0] = Region.NOSE, np.nan
    hu = look_up(tables, head)
    np.testing.assert_allclose(hu[5, 5, 11:19], np.linspace(1000, 300, 8), atol=0.01)
    np.testing.assert_allclose(hu[0], 777, atol=0.01)
    np.testing.assert_allclose(look_up(tables, block(Tissue.SKIN, 1e9)), 777, atol=0.01)


def test_smoothing_has_the_published_kernel_and_spares_bone():
    assert KERNEL[[1, 0, 0], [1, 0, 0], [0, 1, 0]] == pytest.approx(0.01 / np.sqrt([1, 2, 3]))
    hu = np.zeros((17, 17, 40), np.float32)
    hu[8, 8, 8] = hu[8, 8, 30] = 1000
    keep = np.zeros(hu.shape, bool)
    keep[8, 8, 30] = True
    result = smooth(hu, keep)
    assert result[8, 8, 30] == 1000
    profile = result[..., :18].sum(axis=(0, 1)) / 1000
    variance = 7 * 2 * KERNEL[0].sum()
    assert profile @ (np.arange(18) - 8) ** 2 == pytest.approx(variance, rel=1e-3)


@given(st.tuples(*[st.integers(1, 9)] * 3))
def test_smoothing_is_scipys_on_any_shape(shape):
    rng = np.random.default_rng(0)
    hu, keep = rng.uniform(-1000, 1000, shape).astype(np.float32), rng.random(shape) < 0.3
    result = smooth(hu, keep)
    for _ in range(7):
        hu = np.where(keep, hu, ndimage.correlate(hu, KERNEL, mode="nearest"))
    np.testing.assert_allclose(result, hu, atol=0.01)


@given(st.integers(1, 9))
def test_any_number_of_points_is_sampled_in_order(count):
    indices = np.random.default_rng(0).integers(30, 80, (count, 3))
    atlas_mm = torch.tensor(indices * atlas.VOXEL_MM + atlas.LOWEST_MM, dtype=torch.float32)
    prior = atlas.load_prior()
    expected = prior.numpy()[:, *indices.T[::-1]]
    np.testing.assert_allclose(atlas.sample(prior, atlas_mm), expected, atol=1e-4)


def test_convert_registers_the_t2_and_writes_a_valid_ct_that_names_its_method(study, tmp_path):
    result = sctnode("convert", study / "t1", tmp_path, "--method", "lookup", "--t2", study / "t2")
    assert result.returncode == 0, result.stderr
    header = pydicom.dcmread(first := min(tmp_path.iterdir()))
    assert header.SeriesDescription == "NOT COMMISSIONED synthetic LUT CT from T1+T2"
    assert "look-up tables" in header.DerivationDescription
    assert header[0x00711005].value == LookupConverter().model_sha256
    assert len(header.SourceImageSequence) == len(list(study.glob("*/*")))
    assert not dciodvfy_errors(first)
    sct = read_ct(tmp_path)
    ct, sct = voxels(grid.resample(simulated("CT"), sct, -1000))[-170:], voxels(sct)[-170:]
    assert np.abs(sct - ct)[ct > -200].mean() < 124
    assert bone_dice(ct, sct) > 0.75


def test_on_a_real_patient_its_bone_overlaps_the_networks(data):
    t1, t2 = (
        standard_image(sitk.ReadImage(data / "multi-sequence" / "patient03" / f"{name}.nii.gz"))
        for name in ("t1", "t2")
    )
    methods = Methods(CtSettings())
    aligned = align_t2(t1, t2)
    assert not any(check_t2(t1, aligned))
    tables, network = methods.lookup.generate(t1, aligned), methods.network.generate(t1).hu
    both = has_data(t1, tables) & has_data(t2, tables)
    assert bone_dice(voxels(tables)[both], voxels(network)[both]) >= 0.7


def test_the_t2_of_another_person_is_found_out(data):
    t1, t2 = (
        standard_image(sitk.ReadImage(data / "multi-sequence" / f"{name}.nii.gz"))
        for name in ("patient01/t1", "patient04/t2")
    )
    (finding,) = check_t2(t1, align_t2(t1, t2))
    assert (finding.check, finding.effect) == ("agreement", "hold")


def test_a_t2_is_taken_beside_a_t1_and_never_in_its_place(study, tmp_path):
    t1, t2 = inspect([study], Pipeline(LOOKUP).policy).scans
    assert (t1.chosen, t2.verdict, t2.chosen) == (True, "convert", False)
    arguments = study / "t2", tmp_path / "ct", "--method", "lookup", "--accept", "sequence"
    result = sctnode("convert", *arguments)
    assert result.returncode == 3
    assert "sequence can never be accepted" in result.stderr


def test_a_volume_whose_contrast_cannot_be_told_is_not_taken_for_a_t1(tmp_path):
    sitk.WriteImage(simulated("T2")[:, :, 100:108], path := tmp_path / "mr.nii")
    for site, is_held in (SiteSettings(), False), (LOOKUP, True):
        (scan,) = inspect([path], Pipeline(site).policy).scans
        assert scan.detection.sequence == "OTHER"
        assert ("sequence" in {finding.check for finding in scan.obstacles}) == is_held


def test_a_void_that_only_the_t2_shows_holds_the_t1(study, t2, tmp_path):
    with_metal = Subject(t2).void(0, 0, 75, 25)
    write_mr_series(sitk.Cast(500 * with_metal, sitk.sitkUInt16), tmp_path, **T2_HEADER)
    t1, _ = inspect([study / "t1", tmp_path], Pipeline(LOOKUP).policy).scans
    assert [finding.check for finding in t1.obstacles] == ["signal-void"]


def test_what_is_wrong_with_a_named_t2_holds_the_study(study, t2, tmp_path):
    write_mr_series(t2, tmp_path / "other", **T2_HEADER, PatientID="OTHER")
    shutil.copytree(study / "t2", tmp_path / "gap", ignore=shutil.ignore_patterns("MR0050.dcm"))
    for path, check in (
        (tmp_path / "other", "mixed-patients"),
        (tmp_path / "gap", "slice-positions"),
        (study / "t1", "sequence"),
    ):
        outcome = Pipeline(LOOKUP).convert([study / "t1"], t2_path=path)
        assert [finding.check for finding in outcome.chosen.obstacles] == [check]
        assert outcome.ct is None


@pytest.mark.parametrize(
    "options",
    [
        "--t2 x",
        "--library x",
        "--method lookup --model x",
        "--method lookup --uncertainty u.nii",
        "--method lookup --companion uncertainty",
    ],
)
def test_an_option_of_the_other_method_is_refused(options, tmp_path):
    assert sctnode("convert", "mr", "ct", *options.split(), cwd=tmp_path).returncode == 2


def test_a_damaged_library_is_refused(tmp_path):
    content = bytearray((atlas.FOLDER / LIBRARY_FILE).read_bytes())
    content[-1000] ^= 1
    (path := tmp_path / LIBRARY_FILE).write_bytes(content)
    with pytest.raises(SctError, match="damaged"):
        LookupConverter(path)
    with pytest.raises(SctError, match="not an sctnode library"):
        LookupConverter(atlas.FOLDER / "head.safetensors")


def test_a_node_converts_by_tables_and_never_releases_a_t2_alone(clinic, study):
    inbox = clinic.start_tps()
    clinic.start_node(more='[ct]\nmethod = "lookup"')
    clinic.push(study / "t2")
    clinic.wait_for("held")
    refusal = clinic.command("release", 1, "--reason", "x")
    assert (refusal.returncode, "sequence can never be accepted" in refusal.stderr) == (3, True)
    clinic.push("+r", study)
    clinic.wait_for("delivered")
    assert pydicom.dcmread(min(inbox.iterdir())).SeriesDescription.endswith("LUT CT from T1+T2")


def test_the_quality_report_says_how_far_the_two_methods_differ(study, tmp_path):
    (config := tmp_path / "site.toml").write_text("[checks]\ncompare_with_lookup = true")
    options = "--config", config, "--companion", "report", "--json"
    result = sctnode("convert", study / "t1", tmp_path / "ct", *options)
    assert result.returncode == 0, result.stderr
    (note,) = (f for f in json.loads(result.stdout)[0]["findings"] if f["check"] == "lookup")
    assert (note["effect"], note["unit"]) == ("convert", "mm")
    assert 0.5 < note["value"] < 5
    page = pydicom.dcmread(tmp_path / "ct" / "report.dcm").ImageComments
    assert f"differs by {note['value']:.1f} mm of water-equivalent depth" in page


def test_a_site_fits_a_library_that_is_scored_without_each_patient(tmp_path, t2, monkeypatch):
    ct = simulated("CT")
    denser = grid.image_like(voxels(ct) + 400 * (voxels(ct) > 300).astype(np.int16), ct)
    save_patient(tmp_path / "site" / "a", ct=ct, t1=simulated("T1"), t2=t2)
    save_patient(tmp_path / "site" / "b", ct=denser, t1=simulated("T1"))
    monkeypatch.setattr(prepare._Preparation, "_judge", lambda *_: None)  # It has its own tests.
    prepare.prepare(tmp_path / "site", tmp_path / "pairs", prepare.PrepareOptions())
    result = sctnode("train", "pairs", "run", "--method", "lookup", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    scores = json.loads((tmp_path / "run" / "scores.json").read_text())
    # Each is converted with the other's bone, which is 400 HU off.
    low, high = sorted(patient["bias_head_hu"] for patient in scores["by_patient"])
    assert high - low > 80
    assert {table["t2"] for table in scores["tables"]} == {"real", "real, all regions", "fixed"}
    assert (tmp_path / "run" / "tables-t1-t2.png").stat().st_size > 10_000
    assert LookupConverter(tmp_path / "run" / LIBRARY_FILE).patients
    options = "--method", "lookup", "--library", f"run/{LIBRARY_FILE}"
    assert "trained on this patient" in sctnode("commission", "site", *options, cwd=tmp_path).stderr
    refused = sctnode("train", "pairs", "again", "--method", "lookup", "--steps", 5, cwd=tmp_path)
    assert (refused.returncode, "--steps" in refused.stderr) == (2, True)
