"""One study gives one CT: the choice of its scan, site rules, and the second opinion."""

import json
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.data import get_testdata_file

from damage import Subject
from sctnode.config.errors import SctError
from sctnode.config.settings import Rule, SiteSettings
from sctnode.conversion.checks import agreement
from sctnode.conversion.checks.same_head import LEAST_MATCH, make_thumbnail, measure_match
from sctnode.conversion.pipeline import Pipeline
from sctnode.conversion.policy import Policy
from sctnode.conversion.selection.inspection import inspect
from sctnode.imaging.head_view import HeadView
from sctnode.training.simulation.demo_head import write_mr_series
from site_data import simulated
from support import edit, sctnode, small_scan

T2 = {"ScanningSequence": "SE", "RepetitionTime": 2500, "EchoTime": 250}


@pytest.fixture(scope="module")
def study(head, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    coarse = head[::2, ::2, ::2]
    write_mr_series(coarse[:, :, :75], folder / "1", SeriesNumber=1, SeriesDescription="cut [RT]")
    write_mr_series(coarse, folder / "2", SeriesNumber=2, SeriesDescription="space", **T2)
    write_mr_series(coarse, folder / "3", SeriesNumber=3, StationName="MR2")
    write_mr_series(head[::3, ::3, ::3], folder / "4", SeriesNumber=4, ProtocolName="Quick")
    return folder


def test_the_best_fit_scan_is_chosen_and_each_other_is_told_why(study):
    assert [scan.choice for scan in inspect([study]).scans] == [
        "Not chosen: series 3 (T1) passes the checks.",
        "Not chosen: series 3 (T1) has a sequence that the model knows better.",
        "Chosen over series 2 (T2): it has a sequence that the model knows better.",
        "Not chosen: series 3 (T1) has much smaller voxels.",
    ]


@pytest.mark.parametrize(
    ("rules", "series", "verdict"),
    [
        ([Rule(protocol="quick", use="prefer")], "4", "convert"),
        ([Rule(station="MR?", use="never")], "2", "convert"),
        ([Rule(description="SP*", use="allow"), Rule(use="never")], "2", "convert"),
        ([Rule(description="*\N{NO-BREAK SPACE}[rt]", use="prefer")], "1", "hold"),
        ([Rule(description="Simulated*", sequence="PD")], "2", "convert"),
        (
            [Rule(source="PACS", use="never"), Rule(protocol="quick", station="MR2", use="prefer")],
            "3",
            "convert",
        ),
    ],
)
def test_rules_override_the_choice(rules, series, verdict, study):
    scans = inspect([study], Policy(SiteSettings(rules=rules))).scans
    (chosen,) = (scan for scan in scans if scan.chosen)
    assert (chosen.attribute("SeriesNumber"), chosen.verdict) == (series, verdict)


@pytest.mark.parametrize(("scale", "status"), [(1, 0), (1.06, 3)])
def test_a_second_sequence_is_registered_and_compared(scale, status, coarse_head, tmp_path):
    t2 = simulated("T2")[::2, ::2, ::2]
    t2.SetSpacing(np.multiply(t2.GetSpacing(), scale).tolist())
    t2.SetOrigin(np.add(t2.GetOrigin(), (4, -7, 9)).tolist())  # the patient moved
    t2.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.1, 0, 0.05).GetMatrix())
    write_mr_series(coarse_head, tmp_path / "mr" / "t1")
    write_mr_series(t2, tmp_path / "mr" / "t2", SeriesNumber=2, **T2)
    result = sctnode("convert", tmp_path / "mr", tmp_path / "ct", "--json")
    (finding,) = (
        f for f in json.loads(result.stdout)[0]["findings"] if "The CT from" in f["message"]
    )
    assert "series 2 (T2)" in finding["message"]
    assert (result.returncode, finding["effect"]) == (status, "hold" if status else "convert")
    assert (tmp_path / "ct").exists() == (status == 0)


def test_metal_in_one_scan_holds_the_others(coarse_head, tmp_path):
    spoilt = sitk.Image(coarse_head)
    spoilt[25:45, 45:65, 70:90] = 0
    write_mr_series(spoilt, tmp_path / "t1")
    write_mr_series(coarse_head, tmp_path / "t2", SeriesNumber=2, **T2)
    assert [[f.check for f in s.obstacles] for s in inspect([tmp_path]).scans] == [
        ["signal-void"]
    ] * 2


def test_two_studies_are_not_chosen_between_but_a_stray_image_is_set_aside(tmp_path):
    def convert():
        return Pipeline(SiteSettings()).convert([tmp_path])

    small_scan(tmp_path)
    shutil.copy(get_testdata_file("MR_small.dcm", download=False), tmp_path)
    assert len(convert().chosen.frames) == 8
    assert "mixed-patients" not in convert().reason
    files = small_scan(tmp_path, StudyInstanceUID="2.25.7")
    with pytest.raises(SctError, match="2 MR studies"):
        convert()
    for file in files:
        edit(file, PatientID="OTHER")
    assert "[mixed-patients]" in convert().reason


def marked(*values, origin="ORIGINAL"):
    return {"ImageType": [origin, "PRIMARY", *values]}


SCOUT = {"SequenceName": "*fl3d1_ns", "RepetitionTime": 3.15, "EchoTime": 1.37, "FlipAngle": 8}


@pytest.mark.parametrize(
    ("header", "verdict"),
    [
        (SCOUT | {"SeriesDescription": "AAHScout"}, "ignore"),
        (SCOUT, "ignore"),
        ({"SeriesDescription": "t1 fast"}, "hold"),
    ],
)
def test_no_scout_or_coarse_scan_stands_in_for_a_held_one(
    header, verdict, head, coarse_head, tmp_path
):
    write_mr_series(head[:, :, ::2], tmp_path / "1", **marked("M", "ND"))
    write_mr_series(coarse_head, tmp_path / "2", SeriesNumber=2, **marked("M", "DIS2D"), **header)
    fine, coarse = inspect([tmp_path]).scans
    assert (fine.chosen, fine.held_by, coarse.verdict) == (True, ["distortion"], verdict)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (marked("M", "DIS3D"), marked("M", "DIS2D")),
        (marked("M", "DIS3D", origin="DERIVED"), marked("M", "DIS2D")),
        (marked("M", "DIS3D") | {"ContrastBolusAgent": "Gd"}, marked("M", "DIS2D")),
        (marked("DIXON", "IN_PHASE", origin="DERIVED"), marked("DIXON", "OUT_PHASE")),
        (marked("DIXON", "IN_PHASE", origin="DERIVED"), marked("DIXON", "WATER")),
        (marked("IP"), marked("W")),
        ({"SeriesDescription": "t1_vibe_dixon_in"}, {"SeriesDescription": "t1_vibe_dixon_W"}),
        ({"SeriesDescription": "InPhase: LAVA-Flex"}, {"SeriesDescription": "WATER: LAVA-Flex"}),
        ({}, {"ScanOptions": "FS"}),
        ({"EchoTime": 2.46}, {"EchoTime": 1.23}),
    ],
)
def test_the_better_reconstruction_wins_over_a_later_series(better, worse, tmp_path):
    gradient_echo = {"ScanningSequence": "GR", "MagneticFieldStrength": 3}
    for number, header in (5, better), (6, worse):
        series = {"SeriesNumber": number, "SeriesInstanceUID": f"2.25.{number}"}
        small_scan(tmp_path / str(number), **gradient_echo, **series, **header)
    assert [scan.chosen for scan in inspect([tmp_path]).scans] == [True, False]


@pytest.mark.parametrize("description", ["ADNI_Sag3D MPRAGE", "AAHScout"])
def test_the_next_patient_in_an_open_exam_is_held(description, real_mr, tmp_path):
    (enhanced,) = real_mr("xa-enhanced-t1").iterdir()
    exam = pydicom.dcmread(enhanced, stop_before_pixels=True)
    keywords = "PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID"
    identity = {keyword: exam.get(keyword) for keyword in keywords}
    for file in real_mr("philips-t1").iterdir():
        edit(file, tmp_path / file.name, **identity, SeriesDescription=description)
    (chosen,) = (scan for scan in inspect([tmp_path, enhanced]).scans if scan.chosen)
    assert "agreement" in chosen.held_by
    assert "another patient" in chosen.obstacles[-1].message


def test_one_persons_scans_match_in_any_sequence_and_pose_and_two_peoples_do_not(data):
    def thumbnail(mr):
        return make_thumbnail(HeadView(mr))

    t1, flair, other = (
        sitk.ReadImage(data / "multi-sequence" / f"{name}.nii.gz")
        for name in ("patient03/t1", "patient03/flair", "patient04/t1")
    )
    moved = Subject(flair).turned(nod=12, turn=15)
    assert measure_match(thumbnail(t1), thumbnail(moved)) > 1.5 * LEAST_MATCH
    assert measure_match(thumbnail(t1), thumbnail(other)) < LEAST_MATCH / 1.5


def test_a_second_scan_that_cannot_be_registered_is_a_finding(study, monkeypatch):
    def fail(*_):
        raise SctError("the two scans could not be registered")

    monkeypatch.setattr(agreement, "register_cts", fail)
    pipeline, paths = Pipeline(SiteSettings()), [study / "2", study / "3"]
    conversion = pipeline.methods.by_network(inspect(paths[1:]).scans[0].image, uncertainty=True)
    monkeypatch.setattr(pipeline.methods, "by_network", lambda mr, **_: conversion._replace(mr=mr))
    assert "[agreement] The scan could not be compared" in pipeline.convert(paths).reason
    assert pipeline.convert(paths, Policy(accept=["agreement"])).ct
