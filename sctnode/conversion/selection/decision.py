"""The one decision on a study: which scan gives its CT, and what holds it.

`decide` reads no file and changes nothing. The command line, the node, commissioning and the
preparation of training data all take their scans from it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

from sctnode.config.names import PATIENT_CHECKS, T1_SEQUENCES, Check
from sctnode.conversion.checks.same_head import check_same_head
from sctnode.conversion.findings import Finding, Verdict
from sctnode.conversion.policy import Policy
from sctnode.conversion.selection.ranking import MUCH_COARSER, Ranking, useful_voxel_mm3
from sctnode.conversion.selection.scan import JudgedScan, Scan
from sctnode.dicom_io.processes import in_threads
from sctnode.dicom_io.reading.stacks import Stack

TAKEN_AS_T2 = "Taken as the T2 of the look-up method."


@dataclass(frozen=True)
class Decision:
    """What is to become of a study.

    Parameters
    ----------
    scans
        All its scans in the order given, each with its findings and its verdict.
    chosen
        The best scan. If all are ignored, it is the one that came nearest.
    t2
        The best T2 that passes its checks, which the look-up method uses beside a T1.
    second_opinion
        The best passing scan of another sequence, whose CT is compared with the chosen one's.
    """

    scans: tuple[JudgedScan, ...]
    chosen: JudgedScan | None = None
    t2: JudgedScan | None = None
    second_opinion: JudgedScan | None = None

    @property
    def verdict(self) -> Verdict:
        return self.chosen.verdict if self.chosen else Verdict.IGNORE

    @property
    def considered(self) -> list[JudgedScan]:
        """The scans that are not ignored."""
        return [scan for scan in self.scans if scan.verdict != Verdict.IGNORE]

    @property
    def is_rejected(self) -> bool:
        """Whether a person has rejected every scan from which a CT might be made."""
        return self.chosen is not None and self.chosen.rejected

    @property
    def reason(self) -> str:
        """Why there is no CT, in one line."""
        if self.chosen is None:
            return "There are no DICOM files."
        if self.is_rejected:
            return "Its scans were rejected."
        return " ".join(f"[{f.check}] {f.message}" for f in self.chosen.obstacles)

    def with_findings(self, findings: Iterable[Finding]) -> Self:
        """A copy with further findings on the chosen scan, such as those on its CT.

        The choice stands. If they hold the chosen scan, no other takes its place.
        """
        assert self.chosen
        chosen = self.chosen.with_findings(findings)
        scans = tuple(chosen if scan is self.chosen else scan for scan in self.scans)
        return replace(self, scans=scans, chosen=chosen)


def decide(scans: Sequence[Scan], policy: Policy) -> Decision:
    """Judge the scans of one study, and choose the one to convert.

    Parameters
    ----------
    scans
        The study's scans, as `inspection.examine` gives them.
    policy
        The site's rules, and what has been accepted, released and rejected.
    """
    judged = [_apply_policy(scan, policy) for scan in scans]
    judged = [scan.with_findings(_found_in_other_scans(scan, scans)) for scan in judged]
    if policy.site.ct.method == "lookup":
        judged = _admit_t2s(judged)
    judged = [scan.with_findings(_check_sequence(scan, policy)) for scan in judged]
    ranking = Ranking(judged)
    judged = _hold_coarse_stand_ins(judged, ranking)

    ranked = sorted(judged, key=ranking.rank)
    if not ranked or ranked[0].verdict == Verdict.IGNORE:
        return Decision(tuple(judged), ranked[0] if ranked else None)

    best, *others = (scan for scan in ranked if scan.verdict != Verdict.IGNORE)
    passing = [scan for scan in others if scan.verdict == Verdict.CONVERT]
    t2 = next((scan for scan in passing if scan.detection.sequence == "T2"), None)
    second_opinion = _second_opinion(best, passing)

    explained = {scan: scan for scan in judged}
    explained[best] = replace(best, chosen=True, choice=_why_chosen(best, others, ranking))
    for scan in others:
        choice = f"Not chosen: {best.name} {ranking.advantage(best, scan)}."
        if scan is t2 and policy.site.ct.method == "lookup":
            choice = TAKEN_AS_T2
        explained[scan] = replace(scan, choice=choice)
    decision = Decision(
        scans=tuple(explained.values()),
        chosen=explained[best],
        t2=t2 and explained[t2],
        second_opinion=second_opinion and explained[second_opinion],
    )
    by_site = policy.site_findings(best.source) if isinstance(best.source, Stack) else ()
    return decision.with_findings([*_compare_heads(best, judged), *by_site])


def _apply_policy(scan: Scan, policy: Policy) -> JudgedScan:
    judged = JudgedScan(
        scan.source,
        scan.detection,
        spacing_mm=scan.spacing_mm,
        thumbnail=scan.thumbnail,
        kept_head=scan.kept_head,
        acceptances=policy.acceptances(scan.source),
        preferred_by=policy.rule_with_use(scan.source, "prefer"),
    )
    judged = judged.with_findings([*scan.findings, *policy.findings(scan.source)])
    is_rejected = judged.verdict != Verdict.IGNORE and policy.is_rejected(scan.source)
    return replace(judged, rejected=is_rejected)


def _found_in_other_scans(scan: JudgedScan, study: Sequence[Scan]) -> Iterator[Finding]:
    """Metal is in the patient, so a scan that happens to hide it is no safer."""
    if scan.verdict == Verdict.IGNORE:
        return
    known = {finding.check for finding in scan.findings if not finding.is_note}
    for other in study:
        for finding in other.findings:
            if finding.check in PATIENT_CHECKS - known and not finding.is_note:
                known.add(finding.check)
                shared = replace(finding, observation=f"In {other.name}: {finding.observation}")
                # Its coordinates mean nothing in another frame of reference.
                reference, own = (s.attribute("FrameOfReferenceUID") for s in (other, scan))
                yield shared if reference == own else shared.at(None)


def _admit_t2s(scans: list[JudgedScan]) -> list[JudgedScan]:
    """The look-up method makes no CT from a T2 alone, but takes one beside a T1."""
    if not any(scan.is_candidate and scan.detection.sequence in T1_SEQUENCES for scan in scans):
        return scans
    return [replace(scan, only_assists=scan.detection.sequence == "T2") for scan in scans]


def _check_sequence(scan: JudgedScan, policy: Policy) -> Iterator[Finding]:
    sequence = scan.detection.sequence
    if sequence in policy.sequences or scan.only_assists or scan.verdict == Verdict.IGNORE:
        return
    if not scan.detection.anatomical:
        return  # It has a finding that says so, which someone has accepted.
    if sequence == "OTHER" and not scan.frames and policy.site.ct.method == "network":
        return  # A volume file has no header that could have told, and the network needs no name.
    known = ", ".join(policy.sequences)
    observation = f"The sequence is {sequence} ({scan.detection.evidence})."
    advice = f"Send one that the model knows: {known}."
    yield Finding(Check.SEQUENCE, observation, advice, sequence, known)


def _hold_coarse_stand_ins(scans: list[JudgedScan], ranking: Ranking) -> list[JudgedScan]:
    """While the fine scans are held, a much coarser one must not slip through in their place."""
    candidates = [scan for scan in scans if scan.is_candidate]
    coarse = [scan for scan in candidates if ranking.is_much_coarser(scan)]
    finest = ranking.finest
    if finest is None or any(s.verdict == Verdict.CONVERT for s in candidates if s not in coarse):
        return scans

    def check(scan: JudgedScan) -> Iterator[Finding]:
        if scan in coarse and not (scan.preferred_by or scan.is_broken):
            ratio = useful_voxel_mm3(scan) / useful_voxel_mm3(finest)
            observation = (
                f"Its voxels are much larger than those of {finest.name}, which is held by "
                f"{', '.join(finest.held_by)}."
            )
            advice = "Put the finer scan right, as it is probably the one meant for planning."
            yield Finding(Check.COARSER_SCAN, observation, advice, ratio, MUCH_COARSER, "times")

    return [scan.with_findings(check(scan)) for scan in scans]


def _second_opinion(best: JudgedScan, passing: list[JudgedScan]) -> JudgedScan | None:
    """The best scan of another sequence. T1 and T1C are so alike that they come last."""
    sequence = best.detection.sequence
    others = [scan for scan in passing if scan.detection.sequence != sequence]
    return min(
        others,
        key=lambda scan: {scan.detection.sequence, sequence} == set(T1_SEQUENCES),
        default=None,
    )


def _why_chosen(best: JudgedScan, others: list[JudgedScan], ranking: Ranking) -> str:
    if not others:
        return "Chosen as the study's only candidate."
    return f"Chosen over {others[0].name}: it {ranking.advantage(best, others[0])}."


def _compare_heads(best: JudgedScan, study: list[JudgedScan]) -> Iterator[Finding]:
    """The next patient may have been scanned while this exam was still open."""

    def compare(other: JudgedScan) -> list[Finding]:
        if other is best or not (best.thumbnail and other.thumbnail):
            return []
        return list(check_same_head(best.thumbnail, other.thumbnail, other.name))

    return chain(*in_threads(compare, study))
