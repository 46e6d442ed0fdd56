"""What the DICOM headers say about whether a stack is fit for planning."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from pydicom import uid

from sctnode.conversion.findings import Check, Finding, Verdict
from sctnode.dicom_io.frames import Frame
from sctnode.dicom_io.stacks import Stack

POSITION_TOLERANCE_MM = 0.15  # some scanners round positions to 0.1 mm
ADULT_YEARS = 18
_LOSSY_SYNTAXES = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless}


def check_header(stack: Stack) -> Iterator[Finding]:
    yield from _frame_of_reference(stack)
    if stack.has_geometry:
        yield from _slice_positions(stack)
    else:
        yield Finding(
            Check.GEOMETRY,
            "Image position, orientation or pixel spacing is missing or invalid. "
            "Export the series again from the scanner.",
        )
    yield from _compression(stack)
    yield from _distortion(stack)
    yield from _age(stack.first)


def check_one_patient(frames: Iterable[Frame]) -> Iterator[Finding]:
    patients = {
        (frame.text("PatientID"), frame.text("PatientName").upper().rstrip("^= "))
        for frame in frames
    }
    if len(patients) > 1:
        yield Finding(
            Check.MIXED_PATIENTS,
            f"The images carry {len(patients)} different patient IDs or names. "
            "Send one patient's study at a time.",
        )


def _frame_of_reference(stack: Stack) -> Iterator[Finding]:
    references = {frame.text("FrameOfReferenceUID") for frame in stack.frames}
    if len(references) > 1:
        yield Finding(
            Check.GEOMETRY,
            f"The slices lie in {len(references)} frames of reference; expected one. "
            "Export the series again from the scanner.",
        )
    elif not all(references) or not stack.first.text("StudyInstanceUID"):
        yield Finding(
            Check.FRAME_OF_REFERENCE,
            "The scan names no frame of reference or study, so contours drawn on it will not "
            "be linked to the CT. Export it without anonymisation.",
        )


def _slice_positions(stack: Stack) -> Iterator[Finding]:
    if len(stack.frames) < 2:
        return
    gaps_mm = np.diff(stack.offsets_mm[:, 2])
    usual_mm = float(np.percentile(gaps_mm, 30, method="lower"))
    even_mm = np.outer(np.arange(len(stack.frames)), (0, 0, gaps_mm.mean()))
    # Losing every second slice leaves even gaps, but the header still has the true one.
    stated_mm = abs(stack.first.number("SpacingBetweenSlices"))
    if stated_mm or stack.first.text("MRAcquisitionType") == "3D":
        stated_mm = max(stated_mm, stack.first.number("SliceThickness"))
    expected_mm = stated_mm if 0 < 1.9 * stated_mm < usual_mm else usual_mm
    if doubled := np.count_nonzero(gaps_mm < 0.01):
        fault = f"{doubled} slice(s) are doubled: different images lie at one position"
    elif gaps_mm.max() > 1.5 * expected_mm:
        missing = (np.round(gaps_mm / expected_mm) - 1).clip(min=0).sum()
        fault = (
            f"{missing:.0f} slice(s) are missing: there is a gap of {gaps_mm.max():.2f} mm "
            f"where {expected_mm:.2f} mm is expected"
        )
    elif (error_mm := np.abs(stack.offsets_mm - even_mm).max()) > POSITION_TOLERANCE_MM:
        fault = (
            f"Slices lie up to {error_mm:.2f} mm off an even, straight stack; "
            f"the limit is {POSITION_TOLERANCE_MM} mm"
        )
    else:
        return
    yield Finding(Check.SLICE_POSITIONS, f"{fault}. Send the complete series again.")


def _compression(stack: Stack) -> Iterator[Finding]:
    if any(
        frame.text("LossyImageCompression") == "01"
        or frame.text("TransferSyntaxUID") in _LOSSY_SYNTAXES
        for frame in stack.frames
    ):
        yield Finding(Check.LOSSY_COMPRESSION, "The images lost detail. Send the originals.")


def _distortion(stack: Stack) -> Iterator[Finding]:
    marks = {*stack.first.values("ImageType"), *stack.first.values("SiemensImageType")}
    if "DIS3D" in marks:
        return
    if "DIS2D" in marks:
        yield Finding(Check.DISTORTION, "Distortion is corrected in plane only.", Verdict.CONVERT)
    elif "ND" in marks:
        yield Finding(
            Check.DISTORTION,
            "Distortion correction is off, so the skull may be displaced. "
            "Reconstruct the scan with 3D correction.",
        )
    else:
        yield Finding(Check.DISTORTION, "Distortion correction is not recorded.", Verdict.CONVERT)


def _age(frame: Frame) -> Iterator[Finding]:
    born, scanned = frame.text("PatientBirthDate"), frame.text("StudyDate")
    if match := re.fullmatch(r"(\d+)([DWMY])", frame.text("PatientAge")):
        years = int(match[1]) / {"D": 365.25, "W": 52.18, "M": 12, "Y": 1}[match[2]]
    elif born.isdecimal() and scanned.isdecimal():
        years = (int(scanned) - int(born)) / 10_000  # both are YYYYMMDD
    else:
        return
    if 0 < years < ADULT_YEARS:  # anonymisers write an age of zero
        yield Finding(
            Check.PATIENT_AGE,
            f"The patient is under {ADULT_YEARS}, and the model is for adults. Plan on a real CT.",
        )
