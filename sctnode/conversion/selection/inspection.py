"""From files to scans: sorting them into stacks, naming their sequences and running the checks."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from pydicom.uid import UID

from sctnode.config.errors import SctError
from sctnode.config.names import Check
from sctnode.conversion.checks import header
from sctnode.conversion.checks.same_head import could_show_whole_head, make_thumbnail
from sctnode.conversion.checks.slices import check_blank_slices
from sctnode.conversion.checks.voxels import check_image
from sctnode.conversion.findings import Finding, Verdict
from sctnode.conversion.policy import Policy
from sctnode.conversion.selection import sequence
from sctnode.conversion.selection.decision import decide
from sctnode.conversion.selection.pixel_sequence import settle_by_pixels
from sctnode.conversion.selection.scan import JudgedScan, Scan
from sctnode.conversion.selection.sequence import Detection
from sctnode.dicom_io.processes import in_threads
from sctnode.dicom_io.reading.frames import MR_IMAGE_CLASSES, read_headers
from sctnode.dicom_io.reading.stacks import Stack, group_by, sort_into_stacks
from sctnode.dicom_io.volumes import is_volume_file
from sctnode.imaging.head_view import HeadView

SCANS_AT_ONCE = 4  # Each takes some hundred megabytes.
NOTHING_TO_DO = "Nothing needs to be done."
EXPORT_AGAIN = "Export it again."
# After these findings, the voxels show no brain that could be compared or have a contrast.
NO_WHOLE_HEAD = Check.NOT_A_HEAD, Check.SLICE_POSITIONS, Check.SEQUENCE


@dataclass(frozen=True)
class Examination:
    """The scans of each study that was found, and the number of files that are not DICOM."""

    studies: list[list[Scan]]
    not_dicom: int


@dataclass(frozen=True)
class Inspection:
    """The scans of all studies, each judged within its own."""

    scans: list[JudgedScan]
    not_dicom: int


def inspect(paths: Collection[Path], policy: Policy | None = None) -> Inspection:
    """Run every check that needs no network, and decide each study.

    Parameters
    ----------
    paths
        Files and folders. A volume file counts only if it is named itself.
    policy
        The site's rules and acceptances. By default there are none.
    """
    policy = policy or Policy()
    examination = examine(paths, policy)
    scans = [scan for study in examination.studies for scan in decide(study, policy).scans]
    return Inspection(scans, examination.not_dicom)


def examine(paths: Collection[Path], policy: Policy) -> Examination:
    """Read the files and check each scan on its own. Each volume file is a study of its own."""
    for path in paths:
        if not path.exists():
            raise SctError(f"{path} does not exist")
    headers = read_headers(path for path in paths if not is_volume_file(path))
    studies = examine_stacks(sort_into_stacks(headers.frames), policy)
    studies += [[examine_volume(path)] for path in paths if is_volume_file(path)]
    studies += [[_damaged_file(path)] for path in headers.damaged]
    return Examination(studies, headers.not_dicom)


def examine_stacks(stacks: Iterable[Stack], policy: Policy) -> list[list[Scan]]:
    """The scans of each study among these stacks."""
    by_study = group_by(stacks, lambda stack: stack.first.text("StudyInstanceUID"))
    studies = [_examine_headers(study, policy) for study in by_study.values()]
    # A first decision, from the headers alone, tells which voxels are needed.
    decisions = [decide(study, policy) for study in studies]
    is_one_study = sum(decision.verdict != Verdict.IGNORE for decision in decisions) == 1
    needed, kept = set(), set()
    for study, decision in zip(studies, decisions, strict=True):
        if decision.verdict == Verdict.IGNORE:
            continue
        likely_used = decision.chosen, decision.t2, decision.second_opinion
        for scan, judged in zip(study, decision.scans, strict=True):
            if judged.verdict != Verdict.IGNORE or _shows_the_patient(scan):
                needed.add(scan)
            if is_one_study and judged in likely_used:
                kept.add(scan)

    def with_voxels(scan: Scan) -> Scan:
        return _examine_voxels(scan, policy, scan in kept) if scan in needed else scan

    examined = iter(in_threads(with_voxels, [*chain(*studies)], SCANS_AT_ONCE))
    return [[next(examined) for _ in study] for study in studies]


def examine_volume(path: Path) -> Scan:
    """A volume file has no header, so its name or its pixels tell the sequence."""
    return _examine_voxels(Scan(path, sequence.detect_by_file_name(path.name)), Policy(), True)


def _examine_headers(stacks: list[Stack], policy: Policy) -> list[Scan]:
    images = [stack for stack in stacks if _is_mr_image(stack)]
    mixed = list(header.check_one_patient(frame for stack in images for frame in stack.frames))
    by_series = group_by(images, lambda stack: stack.first.text("SeriesInstanceUID"))
    scans = []
    for stack in stacks:
        if not _is_mr_image(stack):
            scans.append(_other_object(stack))
            continue
        series = by_series[stack.first.text("SeriesInstanceUID")]
        detection = _detect(stack, series, policy)
        findings = []
        if not detection.anatomical:
            findings.append(_not_anatomical(detection))
        if _is_meant_for_planning(detection, stack, policy):
            findings += [*mixed, *header.check_one_geometry(stack, series)]
            findings += header.check_header(stack, policy.site.checks)
        scan = Scan(stack, detection, tuple(findings))
        scans.append(replace(scan, spacing_mm=stack.spacing_mm) if stack.has_geometry else scan)
    return scans


def _shows_the_patient(scan: Scan) -> bool:
    """An ignored scan can still show metal in the patient, or the head of another person."""
    detection = scan.detection
    return detection.anatomical or (detection.shows_anatomy and could_show_whole_head(scan.source))


def _is_mr_image(stack: Stack) -> bool:
    return stack.first.text("SOPClassUID") in MR_IMAGE_CLASSES


def _is_meant_for_planning(detection: Detection, source: Stack | Path, policy: Policy) -> bool:
    return detection.anatomical or Check.NOT_ANATOMICAL in policy.acceptances(source)


def _detect(stack: Stack, series: list[Stack], policy: Policy) -> Detection:
    if match := policy.rule_for(stack, "sequence"):
        rule_name, rule = match
        assert rule.sequence
        return Detection(rule.sequence, rule_name)
    detection = sequence.detect_sequence(stack.first)
    if detection.anatomical and header.is_localiser(stack, series):
        return Detection("OTHER", "a few slices in several planes", anatomical=False)
    return detection


def _examine_voxels(scan: Scan, policy: Policy, keep_head: bool) -> Scan:
    """A copy of the scan with what its voxels show."""
    if isinstance(scan.source, Stack) and not scan.source.has_geometry:
        return scan
    if scan.is_broken and not scan.detection.in_doubt:  # A stack with a gap still shows contrast.
        return scan
    is_for_planning = _is_meant_for_planning(scan.detection, scan.source, policy)
    try:
        stored = scan.read_image()
        head = HeadView(stored)
    except SctError as error:
        if not is_for_planning:
            return scan
        observation = f"Cannot read the scan: {error}."
        unreadable = Finding(Check.UNREADABLE, observation, EXPORT_AGAIN, "unreadable", "readable")
        return replace(scan, findings=(*scan.findings, unreadable))

    # A blank slice would set off other checks too, and under the wrong name.
    findings = list(check_blank_slices(stored, head)) or list(check_image(head))
    is_head = not any(finding.check in NO_WHOLE_HEAD for finding in findings)
    if scan.detection.in_doubt and is_head:
        detection = settle_by_pixels(scan.detection, head)
        if scan.frames:
            detection = sequence.with_contrast_agent(detection, scan.frames[0])
        scan = replace(scan, detection=detection)
    if scan.is_broken:
        return scan
    return replace(
        scan,
        findings=(*scan.findings, *findings) if is_for_planning else scan.findings,
        spacing_mm=head.spacing_mm,
        thumbnail=make_thumbnail(head) if is_head else None,
        kept_head=head if keep_head else None,
    )


def _not_anatomical(detection: Detection) -> Finding:
    observation = f"This is not an anatomical scan: {detection.evidence}."
    return _ignored(Check.NOT_ANATOMICAL, observation, detection.evidence, "an anatomical scan")


def _other_object(stack: Stack) -> Scan:
    kind = UID(stack.first.text("SOPClassUID")).name
    observation = f"This is {kind}, not a greyscale MR image."
    finding = _ignored(Check.NOT_MR_IMAGE, observation, kind, "an MR image")
    return Scan(stack, Detection("OTHER", "its SOP class", anatomical=False), (finding,))


def _damaged_file(path: Path) -> Scan:
    observation = f"The header of {path.name} is truncated, damaged or not readable."
    finding = _ignored(Check.UNREADABLE, observation, "unreadable", "readable", EXPORT_AGAIN)
    return Scan(path, Detection("OTHER", "no readable header", anatomical=False), (finding,))


def _ignored(
    check: Check, observation: str, value: str, limit: str, advice: str = NOTHING_TO_DO
) -> Finding:
    return Finding(check, observation, advice, value, limit, effect=Verdict.IGNORE)
