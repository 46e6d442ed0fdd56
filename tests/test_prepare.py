import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

from sctnode.conversion.network.model_file import SHIPPED_MODEL, load_model
from sctnode.evaluation.patients import find_patient
from sctnode.imaging.grid import image_like
from sctnode.training.data.cases import read_cases, write_cases
from sctnode.training.data.prepare import PrepareOptions, prepare
from sctnode.training.simulation.demo_head import write_mr_series
from site_data import moved, rigid, save_patient, simulated
from support import sctnode, small_scan, voxels


def write_ct_series(ct, folder, **attributes):
    stored = image_like((voxels(ct) + 1024).clip(0).astype(np.uint16), ct)
    ct_header = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "SyntheticData": "NO"}
    scale = {"RescaleIntercept": -1024, "RescaleSlope": 1, "StudyInstanceUID": "2.25.7"}
    write_mr_series(stored, folder, **ct_header | scale | attributes)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    ct, t1, t2 = (simulated(kind) for kind in ("CT", "T1", "T2"))
    save_patient(site / "synthrad", mr=t1, ct=ct, mask=sitk.BinaryDilate(ct > -500, (3, 3, 3)))
    write_ct_series(moved(ct[:, :, ::2], rigid((12, -4, 6), (30, -80, 150))), site / "dicom/ct")
    write_mr_series(t1[:, :, ::2], site / "dicom/t1")
    save_patient(site / "dicom", **{"Head T2": t2[:, :, ::2], "dose": t1[:2, :2, :2]})
    larger = sitk.Image(ct)
    larger.SetSpacing((1.12, 0.9, 1.1))
    save_patient(site / "stranger", T1=t1, CT=larger)
    save_patient(site / "no-ct", t1=t1)
    save_patient(site / "offset-ct", t1=t1, ct=ct + 1024)
    result = sctnode("prepare", site, output := tmp_path_factory.mktemp("prepared"))
    assert result.returncode == 0, result.stderr
    return output, result.stdout, json.loads((output / "report.json").read_text())


def test_each_scan_is_used_or_left_out_with_its_reason(prepared):
    output, printed, report = prepared
    reasons = {e["folder"]: e["reason"] for e in report if e["use"] == "left out"}
    assert reasons.keys() == {"dicom", "stranger", "no-ct", "offset-ct"}
    assert "neither a real CT nor an anatomical MR" in reasons["dicom"]
    assert "poor registration" in reasons["stranger"]
    assert "0 CT(s)" in reasons["no-ct"]
    assert "in HU" in reasons["offset-ct"]
    (picture,) = output.glob("*.png")
    assert f"{reasons['stranger']}; see {picture}" in printed


def test_a_patients_scans_share_one_split(prepared):
    used = {(e["folder"], e["sequence"]): e["use"] for e in prepared[2] if e["use"] != "left out"}
    assert used.keys() == {("dicom", "T1"), ("dicom", "T2"), ("synthrad", "T1")}
    assert used["dicom", "T1"] == used["dicom", "T2"] != used["synthrad", "T1"]


def middle_slices(case):
    """These validate much faster than a whole head."""
    ct, mask, brain, mr = (a[120:128] for a in (case.ct, case.mask, case.brain, case.scans[0][1]))
    return replace(case, ct=ct, mask=mask, brain=brain, scans=[(case.scans[0][0], mr)])


def test_the_file_has_each_ct_on_its_mr_and_names_nobody(prepared, tmp_path):
    path = prepared[0] / "pairs.safetensors"
    cases = read_cases([path]).cases
    assert len(cases) == 3
    for case in cases:
        mr, ct = case.scans[0][1].float().numpy(), case.ct.numpy()
        assert np.mean(mr[ct < -900] < 0.3) > 0.99
        assert np.mean(mr[ct > 1000] < 0.5) > 0.95
        assert case.mask[ct > 300].float().mean() > 0.97
    with path.open("rb") as file:
        assert not {b"synthrad", b"SIMULATED"} & set(file.read(10_000).split(b'"'))
    write_cases(tmp_path / "pairs.safetensors", map(middle_slices, cases))
    result = sctnode("train", tmp_path / "pairs.safetensors", tmp_path, "--fine-tune", "--steps", 2)
    assert result.returncode == 0, result.stderr
    known = set(load_model(tmp_path / "model.safetensors").training["patients"])
    assert known > set(load_model(SHIPPED_MODEL).training["patients"])
    assert all(set(case.marks) <= known for case in cases if case.split == "train")


def test_a_pair_that_is_three_millimetres_apart_is_flagged_without_registration(tmp_path):
    ct = moved(simulated("CT"), rigid((0, 0, 0), (0, 3, 0)))
    save_patient(tmp_path / "site" / "a", t1=simulated("T1"), ct=ct)
    options = PrepareOptions(register=False, keep_flagged=True)
    (entry,) = prepare(tmp_path / "site", tmp_path / "out", options)
    assert entry.offset_mm == pytest.approx(3, abs=0.6)
    assert entry.use == "train"
    assert (tmp_path / "out" / entry.picture).exists()


def test_the_three_planes_of_a_real_patient_stay_together(data, tmp_path):
    for case in sorted((data / "paired-slices" / "train").iterdir())[:18]:
        shutil.copytree(case, tmp_path / "site" / case.name)
    report = prepare(tmp_path / "site", tmp_path / "out", PrepareOptions(validation_share=0.3))
    splits = {(e.folder.split("-")[0], e.use) for e in report if e.use != "left out"}
    assert sorted(use for _, use in splits) == ["train"] * 4 + ["val"] * 2


def test_a_synthetic_ct_is_never_taken_for_the_truth(ct_series):
    patient = find_patient(ct_series)
    assert (len(patient.cts), len(patient.others)) == (0, 1)


def test_a_folder_with_two_patients_is_left_out_and_nothing_usable_is_an_error(tmp_path):
    small_scan(tmp_path / "site/a/1", PatientID="1")
    small_scan(tmp_path / "site/a/2", PatientID="2", StudyInstanceUID="2.25.9")
    result = sctnode("prepare", tmp_path / "site", tmp_path / "out")
    assert result.returncode == 1
    assert "2 different patient IDs" in result.stdout
    assert not (tmp_path / "out" / "pairs.safetensors").exists()
