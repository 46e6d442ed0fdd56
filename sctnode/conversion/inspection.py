"""Judging every stack of the input: convert it, hold it or ignore it."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import SimpleITK as sitk
from pydicom.uid import UID

from sctnode.config.errors import SctError
from sctnode.conversion.findings import NEVER_ACCEPTED, Check, Finding, Verdict
from sctnode.conversion.header_checks import check_header, check_one_patient
from sctnode.conversion.image_checks import check_image
from sctnode.conversion.sequence import Detection, detect_by_name, detect_sequence
from sctnode.dicom_io.frames import MR_IMAGE_CLASSES, read_headers
from sctnode.dicom_io.stacks import Stack, group_by, sort_into_stacks
from sctnode.dicom_io.volumes import is_volume_file, read_volume

MODEL_SEQUENCES = ("T1", "T1C", "T2", "FLAIR")  # best first: the model's real truth is all T1


@dataclass
class Scan:
    """A DICOM stack or a volume file, with what the checks found."""

    source: Stack | Path
    detection: Detection
    accept: Collection[Check] = ()
    findings: list[Finding] = field(default_factory=list)
    voxel_mm3: float = float("inf")  # known once the voxels have been read

    def add(self, findings: Iterable[Finding]) -> None:
        acceptable = set(self.accept) - NEVER_ACCEPTED
        self.findings += [
            replace(f, accepted=f.check in acceptable and f.effect != Verdict.CONVERT)
            for f in findings
        ]

    @property
    def obstacles(self) -> list[Finding]:
        return [f for f in self.findings if f.effect != Verdict.CONVERT and not f.accepted]

    @property
    def verdict(self) -> Verdict:
        effects = {finding.effect for finding in self.obstacles}
        return next((v for v in (Verdict.IGNORE, Verdict.HOLD) if v in effects), Verdict.CONVERT)

    def attribute(self, keyword: str) -> str:
        return self.source.first.text(keyword) if isinstance(self.source, Stack) else ""

    def read_image(self) -> sitk.Image:
        source = self.source
        return source.read_image() if isinstance(source, Stack) else read_volume(source)

    def as_json(self) -> dict[str, Any]:
        source = self.source
        return {
            "series_uid": self.attribute("SeriesInstanceUID"),
            "series_number": self.attribute("SeriesNumber"),
            "description": source.name
            if isinstance(source, Path)
            else self.attribute("SeriesDescription"),
            "frames": len(source.frames) if isinstance(source, Stack) else None,
            "sequence": self.detection.sequence,
            "evidence": self.detection.evidence,
            "verdict": self.verdict,
            "findings": [vars(finding) for finding in self.findings],
        }


@dataclass(frozen=True)
class Inspection:
    scans: list[Scan]
    not_dicom: int


def inspect(paths: Collection[Path], accept: Collection[Check] = ()) -> Inspection:
    """Run every check that needs no network. Volume files count only when named themselves."""
    for path in paths:
        if not path.exists():
            raise SctError(f"{path} does not exist")
    headers = read_headers(path for path in paths if not is_volume_file(path))
    studies = group_by(sort_into_stacks(headers.frames), lambda s: s.first.text("StudyInstanceUID"))
    scans = []
    for stacks in studies.values():
        mixed = list(check_one_patient(frame for stack in stacks for frame in stack.frames))
        scans += [_judge_stack(stack, mixed, accept) for stack in stacks]
    scans += [_judge_volume(path, accept) for path in paths if is_volume_file(path)]
    scans += map(_damaged_file, headers.damaged)
    return Inspection(scans, headers.not_dicom)


def _judge_stack(stack: Stack, study_findings: list[Finding], accept: Collection[Check]) -> Scan:
    if (sop_class := stack.first.text("SOPClassUID")) not in MR_IMAGE_CLASSES:
        scan = Scan(stack, Detection("OTHER", "its SOP class", anatomical=False))
        message = f"This is {UID(sop_class).name}, not a greyscale MR image."
        scan.add([Finding(Check.NOT_MR_IMAGE, message, Verdict.IGNORE)])
        return scan
    scan = Scan(stack, detection := detect_sequence(stack.first), accept)
    if not detection.anatomical:
        message = f"This is no anatomical scan: {detection.evidence}."
        scan.add([Finding(Check.NOT_ANATOMICAL, message, Verdict.IGNORE)])
    elif detection.sequence not in MODEL_SEQUENCES:
        message = (
            f"The sequence is {detection.sequence} ({detection.evidence}). "
            f"Send one that the model knows: {', '.join(MODEL_SEQUENCES)}."
        )
        scan.add([Finding(Check.SEQUENCE, message)])
    if scan.verdict != Verdict.IGNORE:
        scan.add([*study_findings, *check_header(stack)])
        if not any(finding.check in NEVER_ACCEPTED for finding in scan.findings):
            _check_voxels(scan)
    return scan


def _judge_volume(path: Path, accept: Collection[Check]) -> Scan:
    _check_voxels(scan := Scan(path, detect_by_name(path.name), accept))
    return scan


def _check_voxels(scan: Scan) -> None:
    try:
        image = scan.read_image()
        scan.voxel_mm3 = math.prod(image.GetSpacing())
        scan.add(check_image(image))
    except SctError as error:
        scan.add([Finding(Check.UNREADABLE, f"Cannot read the scan: {error}.")])


def _damaged_file(path: Path) -> Scan:
    scan = Scan(path, Detection("OTHER", "no readable header", anatomical=False))
    message = f"The header of {path.name} is truncated or damaged; export it again."
    scan.add([Finding(Check.UNREADABLE, message, Verdict.IGNORE)])
    return scan
