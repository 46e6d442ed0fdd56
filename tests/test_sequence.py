import csv
from pathlib import Path

import pytest

from sctnode.conversion.inspection import inspect
from sctnode.conversion.sequence import detect_sequence
from sctnode.dicom_io.frames import Frame


def detect(kind="", tr="", te="", ti="", flip="", name="", **others):
    attributes = {
        "ScanningSequence": kind,
        "RepetitionTime": tr,
        "EchoTime": te,
        "InversionTime": ti,
        "FlipAngle": flip,
        "SeriesDescription": name,
    } | others
    texts = {key: tuple(str(value).split("\\")) for key, value in attributes.items() if value}
    return detect_sequence(Frame(Path(), 0, texts))


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        (("GR", 6, 3, "", 12), "T1"),
        (("GR\\IR", 2300, 3, 900, 9), "T1"),
        (("SE", 550, 12), "T1"),
        (("SE\\IR", 2200, 24, 860, 111, "T1 FLAIR"), "T1"),
        (("GR", 6, 3, "", 12, "AX 3D +C"), "T1C"),
        (("GR", 6, 3, "", 12, "t1_mpr_post_gd"), "T1C"),
        (("GR", 6, 3, "", 12, "t1 pre contrast"), "T1"),
        (("SE", 2500, 237), "T2"),
        (("SE", 2500, 313, "", 90, "mislabelled t1"), "T2"),
        (("SE\\IR", 4800, 300, 1650), "FLAIR"),
        (("SE", 9000, 120, "", 90, "t2_tirm_tra_dark-fluid"), "FLAIR"),
        (("SE", 3000, 12), "PD"),
        (("GR", 20, 3, "", 3), "PD"),
        (("SE\\IR", 4000, 60, 180), "OTHER"),
        (("GR", 700, 20, "", 20, "t2_fl2d_hemo"), "OTHER"),
        (("GR", 5, 2.5, "", 55), "OTHER"),
        (("", "", "", "", "", "Sag T2 CUBE"), "T2"),
        (("", "", "", "", "", "t2_space_flair"), "FLAIR"),
        ((), "OTHER"),
    ],
)
def test_protocols(protocol, expected):
    assert detect(*protocol).sequence == expected


@pytest.mark.parametrize(
    ("agent", "expected"),
    [("Gadovist", "T1C"), ("YES", "T1C"), ("NONE", "T1"), ("No", "T1"), ("ANONYMIZED", "T1")],
)
def test_the_contrast_tag(agent, expected):
    assert detect("GR", 6, 3, "", 12, ContrastBolusAgent=agent).sequence == expected


def test_a_stripped_header_is_unknown_but_a_localiser_is_not_anatomy():
    assert detect().anatomical
    assert not detect("GR", 8, 4, "", 20, "AAHead_Scout").anatomical


def test_every_real_header_gets_its_label(real_mr):
    folder = real_mr("headers")
    with (folder / "labels.csv").open() as table:
        labels = {row["file"]: row["sequence"].split("|") for row in csv.DictReader(table)}
    assert len(labels) == 66
    for name, label in labels.items():
        found = {scan.detection.sequence for scan in inspect([folder / name]).scans}
        assert found and found <= set(label), name
