"""Which scan of a study gives its CT, and why."""

from collections.abc import Callable, Sequence

from sctnode.conversion.findings import Verdict
from sctnode.conversion.policy import MODEL_SEQUENCES
from sctnode.conversion.scan import Scan


def _sequence_rank(scan: Scan) -> int:
    return [*MODEL_SEQUENCES, "PD", "OTHER"].index(scan.detection.sequence)


# In order of weight, each with what the better scan has. Lower is better.
_CRITERIA: dict[str, Callable[[Scan], float]] = {
    "is an anatomical scan": lambda scan: scan.verdict == Verdict.IGNORE,
    # Even if it is held: a scan in another position is no substitute for the planning scan.
    "is preferred by a rule": lambda scan: not scan.preferred_by,
    "passes the checks": lambda scan: scan.verdict != Verdict.CONVERT,
    "could be released": lambda scan: scan.is_broken,
    "has fewer findings": lambda scan: len(
        {f.check for f in scan.findings if f.effect != Verdict.CONVERT}
    ),
    "has a sequence that the model knows better": _sequence_rank,
    "is not derived": lambda scan: scan.attribute("ImageType").startswith("DERIVED"),
    "has smaller voxels": lambda scan: round(scan.voxel_mm3, 2),
    # A scan is repeated when the patient moved, so the later one is the better.
    "is the later series": lambda scan: -scan.number("SeriesNumber"),
    "has the shorter echo time": lambda scan: scan.number("EchoTime"),
}


def _rank(scan: Scan) -> list[float]:
    return [criterion(scan) for criterion in _CRITERIA.values()]


def choose(scans: Sequence[Scan]) -> Scan | None:
    """Return the best scan of one study, and tell each scan why it is or is not that one."""
    ranked = sorted(scans, key=_rank)
    candidates = [scan for scan in ranked if scan.verdict != Verdict.IGNORE]
    for scan in candidates:
        best = candidates[0]
        scan.chosen = scan is best
        if not scan.chosen:
            scan.choice = f"Not chosen: {best.name} {_advantage(best, scan)}."
        elif len(candidates) == 1:
            scan.choice = "Chosen as the study's only candidate."
        else:
            scan.choice = f"Chosen over {candidates[1].name}: it {_advantage(best, candidates[1])}."
    return ranked[0] if ranked else None


def second_opinion(best: Scan, scans: Sequence[Scan]) -> Scan | None:
    """The best fit scan of another sequence. T1 and T1C are so alike that they come last."""
    sequence = best.detection.sequence
    others = [s for s in scans if s.verdict == Verdict.CONVERT and s.detection.sequence != sequence]
    return min(
        others, key=lambda s: (s.detection.sequence[:2] == sequence[:2], _rank(s)), default=None
    )


def _advantage(better: Scan, worse: Scan) -> str:
    reasons = (reason for reason, score in _CRITERIA.items() if score(better) != score(worse))
    return next(reasons, "is as good, and comes first").replace("a rule", better.preferred_by)
