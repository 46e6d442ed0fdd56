"""The names of the checks, and what a check reports. docs/checks.md explains each."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    CONVERT = "convert"
    HOLD = "hold"
    IGNORE = "ignore"


class Check(StrEnum):
    NOT_MR_IMAGE = "not-mr-image"
    NOT_ANATOMICAL = "not-anatomical"
    UNREADABLE = "unreadable"
    GEOMETRY = "geometry"
    SLICE_POSITIONS = "slice-positions"
    MIXED_PATIENTS = "mixed-patients"
    FRAME_OF_REFERENCE = "frame-of-reference"
    SEQUENCE = "sequence"
    SLICE_SPACING = "slice-spacing"
    LOSSY_COMPRESSION = "lossy-compression"
    DISTORTION = "distortion"
    PATIENT_AGE = "patient-age"
    COVERAGE = "coverage"
    NOT_A_HEAD = "not-a-head"
    SKULL = "skull"


# After these findings there is no volume of one patient that could be converted.
NEVER_ACCEPTED = frozenset(
    {
        Check.NOT_MR_IMAGE,
        Check.UNREADABLE,
        Check.GEOMETRY,
        Check.SLICE_POSITIONS,
        Check.MIXED_PATIENTS,
    }
)


@dataclass(frozen=True)
class Finding:
    """`effect` is CONVERT for what is only noted. Messages name no patient."""

    check: Check
    message: str
    effect: Verdict = Verdict.HOLD
    accepted: bool = False
