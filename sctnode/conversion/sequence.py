"""Which contrast a stack has: by its acquisition parameters first, then by its names."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from sctnode.dicom_io.frames import Frame

Sequence = Literal["T1", "T1C", "T2", "FLAIR", "PD", "OTHER"]

_NOT_ANATOMY_TYPES = re.compile(
    r"DIFFUSION.*|PERFUSION.*|ASL|FMRI|EPI|MOSAIC|ADC|FA|TRACEW|P|PHASE.*|R|REAL|I|IMAGINARY"
    r"|.*MAP|M(IN_)?IP.*|MNIP|PROJECTION.*|LOCALIZER|SUB|SUBTRACTION|SWI|TOF|ANGIO|VELOCITY"
    r"|FLOW_ENCODED|FAT|F|UNI|SCREEN SAVE"
)
_NOT_ANATOMY_NAMES = re.compile(
    r"\b(locali[sz]er|3 ?pl(ane)? loc|(aa ?head ?)?scout|(smart)?survey|calibration|field ?map\w*"
    r"|b[01] ?(map|ns)|dwi|dti\w*|diff(usion)?|adc|fmri|bold|\w*casl|asl|perfusion|swi|swan|tof"
    r"|mr[av]|mip|stir|dir|ciss|fiesta|t2 ?star|t[12] ?map\w*|ute|zte|petra)\b"
)
_NOT_ANATOMY_PULSES = re.compile(r"^\*?(ep|fm\d|swi|ci3d|tfi)|epi|dwi|grase", re.IGNORECASE)
_NO_AGENT = re.compile(r"|no|n|none|n/?a|off|false|0|-+|anon\w*|removed|unknown|without.*")
_NOT_ENHANCED = re.compile(r"\b(pre|non?|without|wo|w o|ohne|sans|native?)\b")
_ENHANCED = re.compile(r"\b(post\w*|gad\w*|gd|contrast|ce|km|t1 ?c|t1ce)\b|\+ ?c\b|\bc ?\+")
_BY_NAME: dict[Sequence, str] = {
    "T1": r"\bt1|t1w|mp ?rage|spgr|bravo",
    "FLAIR": r"flair|dark ?fluid|\bda ?fl\b",
    "PD": r"\bpdw?\b|proton",
    "T2": r"\bt2|t2w",
}


@dataclass(frozen=True)
class Detection:
    sequence: Sequence
    evidence: str
    anatomical: bool = True  # OTHER and anatomical: the header does not say what it is


def detect_sequence(frame: Frame) -> Detection:
    names = words(f"{frame.text('SeriesDescription')} {frame.text('ProtocolName')}")
    if evidence := _evidence_against_anatomy(frame, names):
        return Detection("OTHER", evidence, anatomical=False)
    detection = _by_parameters(frame, names) or detect_by_name(names)
    agent = frame.text("ContrastBolusAgent").lower()
    named_enhanced = _ENHANCED.search(names) and not _NOT_ENHANCED.search(names)
    if detection.sequence == "T1" and (named_enhanced or not _NO_AGENT.fullmatch(agent)):
        return Detection("T1C", f"{detection.evidence}, with contrast agent")
    return detection


def detect_by_name(name: str) -> Detection:
    for sequence, pattern in _BY_NAME.items():
        if re.search(pattern, words(name)):
            return Detection(sequence, "its name")
    return Detection("OTHER", "neither its timing nor its name tells the contrast")


def words(name: str) -> str:
    return re.sub(r"[^a-z0-9+]+", " ", name.lower())


def _evidence_against_anatomy(frame: Frame, names: str) -> str | None:
    kinds = frame.values("ImageType")[2:] + frame.values("ComplexImageComponent")
    for kind in kinds + frame.values("AcquisitionContrast"):
        if _NOT_ANATOMY_TYPES.fullmatch(kind):
            return f"image type {kind}"
    if frame.number("SamplesPerPixel") > 1:
        return "a colour image"
    if "EP" in frame.values("ScanningSequence") or frame.text("EchoPlanarPulseSequence") == "YES":
        return "an echo-planar readout"
    if frame.number("DiffusionBValue") > 0:
        return "diffusion weighting"
    for pulse_name in frame.text("SequenceName"), frame.text("VendorSequenceName"):
        if match := _NOT_ANATOMY_PULSES.search(pulse_name):
            return f"a pulse sequence of the kind {match[0]}"
    if match := _NOT_ANATOMY_NAMES.search(names):
        return f"'{match[0]}' in its name"
    return None


def _by_parameters(frame: Frame, names: str) -> Detection | None:
    tr_ms, te_ms = frame.number("RepetitionTime"), frame.number("EchoTime")
    ti_ms, flip_deg = frame.number("InversionTime"), frame.number("FlipAngle")
    if not (tr_ms > 0 and te_ms > 0):
        return None
    kinds = {*frame.values("ScanningSequence"), *frame.values("SequenceVariant")}
    kinds |= set(frame.values("EchoPulseSequence"))
    inverted = ti_ms > 0 or "IR" in kinds
    if kinds & {"GR", "GRADIENT"} or te_ms < 5:
        sequence = _gradient_echo(tr_ms, te_ms, flip_deg, prepared=inverted or "MP" in kinds)
    else:
        named_flair = re.search(_BY_NAME["FLAIR"], f"{names} {frame.text('SequenceName')}")
        if not ti_ms and (inverted or named_flair):
            return None  # the inversion time decides, and is missing
        sequence = _spin_echo(tr_ms, te_ms, ti_ms)
    evidence = f"TR {tr_ms:.4g} ms, TE {te_ms:.4g} ms" + (f", TI {ti_ms:.0f} ms" if ti_ms else "")
    return Detection(sequence, evidence)


def _gradient_echo(tr_ms: float, te_ms: float, flip_deg: float, prepared: bool) -> Sequence:
    if te_ms > 12 or (tr_ms < 12 and flip_deg >= 40):  # T2* weighted, or balanced steady state
        return "OTHER"
    # Without a preparation pulse, T1 weighting needs a flip near or above brain's Ernst angle.
    ernst_deg = math.degrees(math.acos(math.exp(-tr_ms / 1000)))
    return "T1" if prepared or not flip_deg or flip_deg >= 0.8 * ernst_deg else "PD"


def _spin_echo(tr_ms: float, te_ms: float, ti_ms: float) -> Sequence:
    if ti_ms >= 1400 and te_ms >= 60:
        return "FLAIR"
    if ti_ms:
        return "T1" if ti_ms >= 500 and te_ms < 40 else "OTHER"  # shorter ones null fat
    if te_ms >= 60:
        return "T2" if tr_ms >= 1000 else "OTHER"
    return "T1" if tr_ms <= 1000 else "PD"
