import json
import re
import shutil
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom.filereader import read_file_meta_info
from scipy import ndimage

from clinic import http
from sctnode.companions.contours import contours_above
from sctnode.comparison.ct_series import find_ct
from sctnode.config.names import Companion
from sctnode.dicom_io.rt.structures import Structure, read_structures
from sctnode.physics.calibration import CONSENSUS_HEAD
from sctnode.training.simulation.demo_head import write_mr_series
from support import dciodvfy_errors, peer, run, sctnode, voxels, wait_until

SETTINGS = "[ct]\nvoxel_mm = 2\nmask_shell_mm = 1.5"


def convert(mr, folder):
    (config := folder.with_suffix(".toml")).write_text(SETTINGS)
    options = [word for kind in Companion for word in ("--companion", kind)]
    result = sctnode("convert", mr, folder, "--config", config, *options)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def folder(head_series, tmp_path_factory):
    return convert(head_series, tmp_path_factory.mktemp("companions") / "ct")


@pytest.fixture(scope="module")
def ct(folder):
    return find_ct(folder).read_image()


@pytest.mark.parametrize("kind", list(Companion))
def test_each_is_valid_and_of_the_same_patient(kind, folder):
    assert dciodvfy_errors(folder / f"{kind}.dcm") == []
    companion, image = (pydicom.dcmread(folder / name) for name in (f"{kind}.dcm", "CT0001.dcm"))
    assert companion.PatientName == "Образец^Голова"
    assert companion.StudyInstanceUID == image.StudyInstanceUID
    assert companion.SeriesDescription.startswith("NOT COMMISSIONED")


def test_the_conformance_statement_lists_every_class_that_is_written(folder):
    text = (Path(__file__).parents[1] / "docs" / "conformance.md").read_text()
    listed = re.findall(r"Storage \| `(.*)`", text.partition("## Sending")[2])
    written = {read_file_meta_info(path).MediaStorageSOPClassUID for path in folder.iterdir()}
    assert set(listed) == written | {pydicom.uid.KeyObjectSelectionDocumentStorage}  # a rejection


def test_converting_again_gives_the_same_bytes(folder, head_series, tmp_path):
    again = convert(head_series, tmp_path / "again")
    for kind in Companion:
        first, second = (each / f"{kind}.dcm" for each in (folder, again))
        is_same = first.read_bytes() == second.read_bytes()
        assert is_same or kind == Companion.REPORT  # It shows the minute in which it was made.
        assert is_same == (
            pydicom.dcmread(first).SOPInstanceUID == pydicom.dcmread(second).SOPInstanceUID
        )


def test_the_mapping_and_the_maps_hold_the_cts_values_in_place(folder, ct):
    expected = np.interp(hu := voxels(ct), CONSENSUS_HEAD.hu, CONSENSUS_HEAD.spr)
    (item,) = pydicom.dcmread(
        folder / "value-mapping.dcm"
    ).ReferencedImageRealWorldValueMappingSequence
    mapped, times = np.zeros(hu.shape), np.zeros(hu.shape)
    for line in item.RealWorldValueMappingSequence:
        within = (line.DoubleFloatRealWorldValueFirstValueMapped <= hu) & (
            hu <= line.DoubleFloatRealWorldValueLastValueMapped
        )
        mapped[within] = hu[within] * line.RealWorldValueSlope + line.RealWorldValueIntercept
        times += within
    assert (times == 1).all()
    np.testing.assert_allclose(mapped, expected, atol=1e-5)

    slices = hd.get_volume_from_series([pydicom.dcmread(p) for p in folder.glob("CT*")])
    spr, doubt = (
        hd.imread(folder / f"{kind}.dcm").get_volume().match_geometry(slices).array
        for kind in ("stopping-power", "uncertainty")
    )
    np.testing.assert_allclose(
        spr, np.interp(slices.array, CONSENSUS_HEAD.hu, CONSENSUS_HEAD.spr), atol=1e-4
    )
    in_bone, in_brain = (np.median(doubt[abs(slices.array - hu) < 10]) for hu in (700, 30))
    assert in_bone > 5 * in_brain > 0


def test_the_outline_holds_the_head_and_the_shell_lies_around_it(folder, ct):
    external, shell = (s.mask(ct, 2) for s in read_structures(folder / "structures.dcm"))
    assert external[voxels(ct) > -300].mean() > 0.999
    assert (external & shell).sum() < 0.01 * shell.sum()
    assert np.percentile(voxels(ct)[shell], 90) < -400
    middle = external.shape[0] * 2 // 3, external.shape[1] // 2
    assert 2 <= shell[middle].sum() <= 4  # 3 mm on each side, in voxels of 2 mm
    observation = pydicom.dcmread(folder / "structures.dcm").RTROIObservationsSequence[1]
    assert observation.ROIPhysicalPropertiesSequence[0].ROIPhysicalPropertyValue == 0.5


def test_plastimatch_leaves_the_inside_of_the_shell_empty(folder, ct, tmp_path):
    (inputs := tmp_path / "in").mkdir()
    for path in *folder.glob("CT*"), folder / "structures.dcm":
        shutil.copy(path, inputs)
    run(peer("plastimatch"), "convert", "--input", inputs, "--output-prefix", tmp_path / "out")
    ours = read_structures(folder / "structures.dcm")[1].mask(ct, 2)
    theirs = voxels(sitk.ReadImage(next((tmp_path / "out").glob("Mask*")))) > 0
    assert theirs.sum() == pytest.approx(ours.sum(), rel=0.05)
    assert np.percentile(voxels(ct)[theirs], 90) < -400


@given(st.integers(0, 1000))
def test_contours_give_a_region_back_with_its_holes_and_do_not_overlap(seed):
    noise = np.random.default_rng(seed).standard_normal((1, 70, 70))
    field = ndimage.gaussian_filter(noise, 4).astype(np.float32)
    image = sitk.GetImageFromArray(field)
    contours = contours_above(image, level := float(np.percentile(field, 30)))
    # Filling each contour on its own is what a reader does that knows nothing of holes.
    filled = sum(Structure("", "", [contour]).mask(image, 1).astype(int) for contour in contours)
    assert filled.max() == 1
    assert (filled != (field > level)).mean() < 0.02


def test_the_review_contours_each_finding_and_the_report_names_patient_and_place(
    coarse_head, tmp_path
):
    spoilt = sitk.Image(coarse_head)
    spoilt[25:41, 47:63, 72:88] = 0
    write_mr_series(spoilt[:, 10:], tmp_path / "mr", PatientName="Void^Patient")
    options = "--companion review --companion report --json"
    options += " --accept signal-void --accept skull --accept skull-defect"
    result = sctnode("convert", tmp_path / "mr", tmp_path / "ct", *options.split())
    assert result.returncode == 0, result.stderr
    (void,) = (f for f in json.loads(result.stdout)[0]["findings"] if f["check"] == "signal-void")
    ct, review = find_ct(tmp_path / "ct").read_image(), tmp_path / "ct" / "review.dcm"
    masks = {s.name: s.mask(ct, 1) for s in read_structures(review)}
    (in_void,) = (mask for name, mask in masks.items() if f"signal-void: {void['place']}" in name)
    middle = coarse_head.TransformIndexToPhysicalPoint((33, 55, 80))
    assert void["location_mm"] == pytest.approx(middle, abs=4)
    assert in_void[ct.TransformPhysicalPointToIndex(middle)[::-1]]
    assert 15 < in_void.sum() / 1000 < 60
    assert masks["Edge of the MR"].any()
    assert dciodvfy_errors(review) == []
    rois = pydicom.dcmread(review).StructureSetROISequence
    assert any("Plan no beam through them" in roi.ROIDescription for roi in rois)
    text = pydicom.dcmread(tmp_path / "ct" / "report.dcm").ImageComments
    assert text.startswith("Synthetic CT: made despite accepted findings\r\nPatient: Void Patient")


@pytest.mark.filterwarnings("ignore")
def test_pyradplan_imports_ct_and_structures_and_plans_on_them(folder, ct, tmp_path):
    rad = pytest.importorskip("pyRadPlan")
    shutil.copytree(folder, tmp_path / "ct", ignore=shutil.ignore_patterns("review.dcm"))
    image, structures = rad.load_patient(tmp_path / "ct")
    (shell,) = (voi for voi in structures.vois if voi.name == "Mask shell")
    ours = read_structures(folder / "structures.dcm")[1].mask(ct, 2)
    assert voxels(shell.mask).sum() == pytest.approx(ours.sum(), rel=0.05)
    np.testing.assert_array_equal(voxels(image.cube_hu), voxels(ct))
    (external,) = (voi for voi in structures.vois if voi.name == "External")
    assert voxels(external.mask).sum() == pytest.approx((voxels(ct) > -400).sum(), rel=0.06)

    mask = sitk.Image(external.mask) * 0
    z, y, x = np.median(np.argwhere(voxels(ct) > 300), axis=0).astype(int).tolist()
    mask[x - 4 : x + 4, y + 6 : y + 14, z + 6 : z + 14] = 1
    target = rad.cst.create_voi(name="target", voi_type="TARGET", mask=mask, ct_image=image)
    target.objectives = [rad.optimization.objectives.SquaredDeviation(d_ref=60, priority=100)]
    structures = rad.StructureSet(vois=[target, external], ct_image=image)
    beams = {"gantry_angles": [90], "couch_angles": [0], "bixel_width": 4}
    plan = rad.IonPlan(radiation_mode="protons", prop_stf=beams, prop_opt={"solver": "scipy"})
    steering = rad.generate_stf(image, structures, plan)
    influence = rad.calc_dose_influence(image, structures, steering, plan)
    weights = rad.fluence_optimization(image, structures, steering, influence, plan).fluence
    dose = voxels(influence.compute_result_ct_grid(weights)["physical_dose"].values)
    in_target = dose[voxels(mask) > 0]
    assert in_target.std() < 0.08 * in_target.mean()
    assert dose[z + 10, y + 10, x - 20] < 0.02 * in_target.mean()  # behind it


def test_orthanc_gets_what_it_asks_for_and_a_held_study_its_report_alone(clinic, coarse_head):
    def at_orthanc():
        return {
            s["MainDicomTags"]["SeriesDescription"]: s
            for s in json.loads(http(web, "/series?expand")[1])
        }

    port, web = clinic.start_orthanc()
    (clinic.folder / "own.csv").write_text("-1000,0.001\n0,1\n1200,1.6\n")
    inbox = clinic.start_tps()
    clinic.start_node(
        more=f"""[[destinations]]
        ae_title = "PACS"
        host = "127.0.0.1"
        port = {port}
        calibration = "own.csv"
        companions = {json.dumps(list(Companion))}
        {SETTINGS}"""
    )
    write_mr_series(coarse_head, mr := clinic.folder / "mr", PatientAge="017Y")
    clinic.push(mr)
    (report,) = wait_until(at_orthanc).values()
    assert report["MainDicomTags"]["SeriesDescription"].startswith("HELD")
    (instance,) = report["Instances"]
    assert b"[patient-age]" in http(web, f"/instances/{instance}/content/0020-4000")[1]
    assert http(web, f"/instances/{instance}/preview")[1].startswith(b"\x89PNG")
    (clinic.folder / "held.dcm").write_bytes(http(web, f"/instances/{instance}/file")[1])
    assert dciodvfy_errors(clinic.folder / "held.dcm") == []
    assert (clinic.job()["state"], list(inbox.iterdir())) == ("held", [])

    clinic.command("release", 1, "--reason", "grown up")
    clinic.wait_for("delivered")
    modalities = sorted(series["MainDicomTags"]["Modality"] for series in at_orthanc().values())
    assert modalities == ["CT", "OT", "OT", "OT", "OT", "RTSTRUCT", "RTSTRUCT", "RWV"]
    assert not any("replaces" in description for description in at_orthanc())
    assert {pydicom.dcmread(path).Modality for path in inbox.iterdir()} == {"CT"}
    deliveries = [event for event in clinic.audit() if event["event"] == "delivery"]
    assert len({event["curve_sha256"] for event in deliveries}) == 2
