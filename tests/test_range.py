"""Image and range figures, on cases whose answers are known."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import integrate

from proton_plans import WATER, item, profile, r80_mm, water_ball, write_plan
from sctnode.comparison.image_comparison import ssim
from sctnode.comparison.pair import align
from sctnode.comparison.range_error import RangeComparison
from sctnode.config.errors import SctError
from sctnode.dicom_io.rt.dose import read_dose
from sctnode.dicom_io.rt.plan import gantry_axes, read_plan
from sctnode.dicom_io.rt.structures import read_structures
from sctnode.evaluation.evaluate import Request, evaluate
from sctnode.imaging import grid
from sctnode.physics.beams import rays_of_plan_beam
from sctnode.physics.protons import range_in_water_mm
from sctnode.physics.tracing import Medium, trace
from site_data import moved, rigid, simulated
from support import read_ct, sctnode, voxels

AS_IT_LIES = Request(curve=WATER, register=False)


@pytest.fixture(scope="module")
def ct():
    return grid.bin_voxels(sitk.Cast(simulated("CT"), sitk.sitkFloat32), 2)


def ranges(real, synthetic, plan=None):
    """The range figures alone take a fraction of the time of a whole evaluation."""
    return RangeComparison(align(real, synthetic, register=False), WATER, plan)


def test_two_millimetres_more_water_on_every_side_read_as_minus_two():
    figures = ranges(*(water_ball(mm, voxel_mm=1) for mm in (80, 82))).figures()
    assert figures["range_shift_mm"]["median"] == pytest.approx(-2, abs=0.03)
    assert figures["depth_difference_mm"]["median"] == pytest.approx(2, abs=0.03)
    assert np.abs(np.add(figures["range_map"]["shift_mm"], 2)).max() < 0.25
    assert "vertex, head to foot" in [beam["name"] for beam in figures["beams"]]
    for beam in figures["beams"]:
        assert beam["shift_percent"] == pytest.approx(100 * -2 / beam["r80_mm"], abs=0.15)


def test_a_beam_is_judged_by_both_margins():
    # From the side, R80 is 80 mm: MGH allows 3.8 mm, and HPTI 3.5.
    for extra_mm, verdicts in (3.3, [True, True]), (3.65, [True, False]), (4, [False, False]):
        beam = ranges(water_ball(80), water_ball(80 + extra_mm)).figures()["beams"][0]
        assert [beam["passes_mgh"], beam["passes_hpti"]] == verdicts


def test_the_map_shows_an_error_on_the_side_where_it_is(ct):
    denser = sitk.Image(ct)
    denser[60:, :, :] += 500 * sitk.Cast(ct[60:, :, :] > 300, sitk.sitkFloat32)  # the left
    figures = evaluate(ct, denser, AS_IT_LIES).figures
    shifts = {beam["name"]: beam["shift_mm"] for beam in figures["beams"]}
    assert (shifts["left (90°)"] < -1, shifts["right (270°)"]) == (True, 0)
    level = dict(
        zip(
            *(figures["range_map"]["azimuth_deg"], figures["range_map"]["shift_mm"][6]), strict=True
        )
    )
    assert (level[90] < -1, level[270]) == (True, 0)


def test_image_figures(ct):
    hu = voxels(ct)
    sct = grid.image_like(hu + np.select([hu > 300, hu > -200], [-100, 20]).astype("f4"), ct)
    figures = evaluate(ct, sct, AS_IT_LIES).figures
    bone_share = (hu > 300).sum() / (hu > -200).sum()
    assert figures["mae_bone_hu"] == pytest.approx(100)
    assert figures["mae_body_hu"] == pytest.approx(20 + 80 * bone_share, abs=0.1)
    assert figures["bias_hu"] == pytest.approx(20 - 120 * bone_share, abs=0.1)
    assert {b["above_hu"]: b["bias_hu"] for b in figures["by_bin"]}.items() >= {
        0: 20,
        700: -100,
    }.items()
    assert {t["above_hu"]: t["mae_hu"] for t in figures["by_threshold"]}[-200] == figures[
        "mae_body_hu"
    ]
    assert 0.8 < figures["bone_dice"] < 1
    assert 0.98 < figures["ssim"] < 1
    noisy = grid.image_like(hu + np.random.default_rng(0).normal(0, 150, hu.shape).astype("f4"), ct)
    assert 0.5 < evaluate(ct, noisy, AS_IT_LIES).figures["ssim"] < 0.8  # 0.5 where it is flat


def test_ssim_agrees_with_scikit_image(ct):
    from skimage.metrics import structural_similarity

    real = voxels(ct).astype(float)
    other = 0.8 * np.roll(real, 1, axis=2) + np.random.default_rng(0).normal(0, 60, real.shape)
    options = {"data_range": 5000, "use_sample_covariance": False, "full": True}
    _, expected = structural_similarity(real + 1000, other + 1000, **options)
    measured = ssim(ct, grid.image_like(other.astype("f4"), ct), ct > -200)
    assert measured == pytest.approx(expected[real > -200].mean(), abs=1e-4)


def test_a_moved_head_is_registered_and_a_cut_neck_or_a_couch_is_no_error(ct):
    with_couch = sitk.Image(ct)
    with_couch[:, -4:-2, :] = 200
    cut = sitk.ConstantPad(ct[:, :, 25:], (0, 0, 10), (0, 0, 0), -1000)
    sct = moved(cut, rigid((6, -3, 4), (15, -20, 30)))
    figures = evaluate(with_couch, sct, Request()).figures
    assert figures["mae_body_hu"] < 15
    assert 80 < figures["compared_percent"] < 90
    assert figures["range_shift_mm"]["p95_abs"] < 0.3
    assert figures["mask"]["devices_shift_mm"]["max_abs"] > 3
    assert evaluate(with_couch, sct, AS_IT_LIES).figures["mae_body_hu"] > 200


def test_the_mask_shell_shortens_the_range_by_its_thickness():
    ball = water_ball(80)
    effect = evaluate(ball, ball, Request(WATER, False, mask_shell_mm=1.5)).figures["mask"]
    assert effect["shell_shift_mm"]["median"] == pytest.approx(-1.5, abs=0.05)
    assert effect["range_shift_mm"]["p95_abs"] == pytest.approx(1.5, abs=0.1)


@pytest.mark.parametrize("plane", [np.s_[:, :, 80:81], np.s_[:, 55:56, :], np.s_[40:41, :, :]])
def test_a_single_slice_has_the_beams_of_its_plane(plane, ct):
    figures = evaluate(ct[plane], ct[plane], Request()).figures
    assert (figures["mae_body_hu"], figures["ssim"]) == (0, pytest.approx(1, abs=1e-3))
    assert figures["range_shift_mm"]["max_abs"] == 0
    assert len(figures["beams"]) >= 7


def test_ranges_follow_pstar_and_bethes_formula():
    assert range_in_water_mm(np.array([100, 200])) == pytest.approx([77.18, 259.6])

    def mm_per_mev(energy):
        gamma = 1 + energy / 938.272
        beta2 = 1 - gamma**-2
        logarithm = np.log(2 * 0.511 * beta2 * gamma**2 / 75e-6) - beta2
        return 10 * beta2 / (0.307075 * 0.55509 * logarithm)

    for energy in 41, 65, 83.5, 120, 186, 230, 275:
        expected = 1.23 + integrate.quad(mm_per_mev, 10, energy)[0]
        assert range_in_water_mm(np.array([energy])) == pytest.approx(expected, rel=0.002, abs=0.05)


LEFT, BACK, UP = np.eye(3)


@pytest.mark.parametrize(
    ("position", "angles", "source"),
    [
        ("HFS", (0,), -BACK),
        ("HFS", (90,), LEFT),
        ("HFS", (90, 270), UP),  # the usual vertex field
        ("HFS", (270, 90), UP),
        ("HFP", (0,), BACK),
        ("HFP", (90,), -LEFT),
        ("FFS", (90,), -LEFT),
        ("FFS", (90, 90), UP),
        ("FFP", (90,), LEFT),
        ("HFDL", (0,), -LEFT),
        ("HFDR", (90,), BACK),
        ("FFDL", (90,), BACK),
        ("HFS", (0, 0, 90), UP),  # pitch lifts the head
        ("HFS", (0, 0, 0, 90), -LEFT),  # roll turns the patient as the gantry turns
    ],
)
def test_where_the_source_is(position, angles, source):
    np.testing.assert_allclose(gantry_axes(position, *angles)[:, 2], source, atol=1e-12)


@given(st.sampled_from(["HFS", "HFP", "FFS", "FFP"]), st.floats(0, 360), st.floats(0, 360))
def test_the_gantrys_axes_agree_with_pyradplans(position, gantry, couch):
    frames = pytest.importorskip("pyRadPlan.io.dicom._import_plan")
    expected, _ = frames.iec_beam_frame(position, gantry, couch)
    np.testing.assert_allclose(gantry_axes(position, gantry, couch), expected, atol=1e-9)


@settings(max_examples=5, phases=[Phase.generate])
@given(st.sampled_from(["HFS", "FFP", "HFDR"]), *[st.integers(0, 359)] * 2, st.integers(-5, 5))
def test_a_spot_ends_where_geometry_says(tmp_path_factory, position, gantry, couch, pitch):
    centre_mm, offset_mm = np.array([30, -170, 5.0]), np.array([4, -6, 9])
    path = write_plan(
        tmp_path_factory.mktemp("plan") / "plan",
        [(100, [(30, -20)]), (150, [(0, 0), (150, 0)])],
        position,
        centre_mm + offset_mm,
        ("IN", 34.3),
        gantry=gantry,
        couch=couch,
        pitch=pitch,
    )
    comparison = ranges(water_ball(80, centre_mm), water_ball(83, centre_mm), read_plan(path))
    ends_mm = comparison.spot_end_points()
    x, y, z = gantry_axes(position, gantry, couch, pitch).T
    through_mm = offset_mm + 30 * x - 20 * y
    direction = 30 / 1000 * x - 20 / 2000 * y - z
    direction /= np.linalg.norm(direction)
    for radius_mm, found_mm in (80, ends_mm[0, 2:5]), (83, ends_mm[0, 5:]):
        nearest = -through_mm @ direction
        entry = nearest - np.sqrt(radius_mm**2 - through_mm @ through_mm + nearest**2)
        expected_mm = centre_mm + through_mm + (entry + 77.18 - 34.3) * direction
        assert np.linalg.norm(found_mm - expected_mm) < 0.3
    spots = comparison.figures()["spots"]
    assert (spots["count"], spots["compared"], sum(spots["histogram"]["spots"][5:8])) == (3, 2, 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shifter": ("IN", None)}, "range shifter's water-equivalent thickness"),
        ({"position": ""}, "patient position is missing"),
        ({"beam": {"ScanMode": "NONE"}}, "expected scanned protons"),
        ({"beam": {"RadiationType": "ION"}}, "expected scanned protons"),
        ({"beam": {"NumberOfCompensators": 1}}, "compensator"),
        ({"beam": {"VirtualSourceAxisDistances": None}}, "no valid number"),
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused(changes, cause, tmp_path):
    with pytest.raises(SctError, match=cause):
        read_plan(write_plan(tmp_path / "plan", **changes))


def test_a_shifter_without_a_thickness_can_be_given_one(tmp_path):
    shifters = {"RangeShifterSequence": [item(RangeShifterNumber=1, RangeShifterID="RS5")]}
    blank = write_plan(tmp_path / "blank", shifter=("IN", None), beam=shifters)
    for thicknesses_mm in {"": 57}, {"RS5": 57, "RS3": 34}:
        plan = read_plan(blank, thicknesses_mm)
        assert (plan.beams[0].shifters_mm, plan.given_shifters_mm) == ([57], {"RS5": 57})
    with pytest.raises(SctError, match="--range-shifter-mm 'RS5=MM'"):
        read_plan(blank, {"RS3": 34})
    stated = read_plan(write_plan(tmp_path / "stated", shifter=("IN", 20)), {"": 57})
    assert (stated.beams[0].shifters_mm, stated.given_shifters_mm) == ([20], {})


def test_a_shifter_that_is_out_does_nothing(tmp_path):
    assert read_plan(write_plan(tmp_path / "plan", shifter=("OUT", 57))).beams[0].shifters_mm == [0]


def test_depths_agree_with_raystations_dose_on_its_slab(real_rt):
    folder = real_rt("ramp-two-fields")
    structures = {s.name: s for s in read_structures(folder / "RTSTRUCT0004.dcm")}
    axial = grid.grid_around(np.array([[-110.0] * 3, [110.0] * 3]), (0.25, 0.25, 0), (0.5, 0.5, 5))
    # Stopping powers by Bethe's formula, from the electron densities and excitation energies
    # that the structures give.
    spr = np.select(
        [structures[name].mask(axial, 5) for name in ("PMMA", "External")], [1.158, 1.0]
    )
    slab = grid.image_like(spr.astype(np.float32), axial)
    places_mm = np.arange(-90, 90, 0.25)
    for number, beam in enumerate(read_plan(folder / "RTPLAN0005.dcm").beams, start=2):
        dose, probe = read_dose(folder / f"RTDOSE000{number}.dcm").gy, rays_of_plan_beam(beam)
        # Beside the sheet of PMMA, which is too thin for a pencil beam to see alone.
        rays = probe.rays._replace(points_mm=probe.rays.points_mm + np.array([0, 20, 0]))
        ends_mm = trace(Medium(slab), rays, probe.ranges_mm).end_mm
        for end_mm, point_mm, direction in zip(ends_mm, *rays, strict=True):
            expected_mm = r80_mm(places_mm, profile(dose, point_mm, direction, places_mm))
            assert end_mm == pytest.approx(expected_mm, abs=1.5)


def test_the_head_phantom_with_a_denser_skull_through_the_command(real_rt, tmp_path):
    folder = real_rt("head-phantom")
    phantom = read_ct(folder)
    skull = sitk.Cast(phantom > 300, phantom.GetPixelID())
    sitk.WriteImage(phantom + 200 * skull, sct := tmp_path / "sct.nii")
    plan = folder / "RTPLAN0178.dcm"
    result = sctnode("evaluate", folder, sct, "--no-register", "--plan", plan, "--json")
    figures = json.loads(result.stdout)
    assert figures["mae_bone_hu"] == pytest.approx(200)
    assert figures["spots"]["count"] == 1907
    places_mm = np.arange(-95, 0, 0.25)
    for row, beam in zip(figures["beams"], read_plan(plan).beams, strict=True):
        rays = zip(*rays_of_plan_beam(beam).rays, strict=True)
        bone = sitk.Cast(skull, sitk.sitkFloat32)
        bone_mm = np.mean([profile(bone, *ray, places_mm).sum() * 0.25 for ray in rays])
        # The curve rises by 0.086 over 200 HU of bone, and the protons stop in water.
        assert row["shift_mm"] == pytest.approx(-0.086 * bone_mm, abs=0.2)
        assert row["shift_mm"] < -0.3


@pytest.mark.parametrize("pixel_type", [sitk.sitkInt16, sitk.sitkFloat32, sitk.sitkFloat64])
def test_a_scanners_padding_is_air_in_any_type_of_voxel(pixel_type, ct):
    whole_hu = sitk.Round(sitk.Clamp(ct, lowerBound=-1000))
    padded = sitk.Cast(whole_hu, pixel_type)
    padded[:4, :4] = -3024
    pair = align(padded, sitk.Image(padded), register=False)
    for image in pair.ct, pair.sct:
        assert voxels(image).min() == pytest.approx(-1000)
        expected = grid.resample(whole_hu, image, outside=-1000)
        np.testing.assert_allclose(voxels(image), voxels(expected), atol=0.01)
