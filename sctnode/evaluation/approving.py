"""Turning a passing commissioning report into an approval."""

import hashlib
import json
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sctnode.config.errors import SctError
from sctnode.conversion.approvals import Approval

FORMAT_VERSION = 1
REPORT_FILE = "report.json"


def report_sha256(report: dict[str, Any]) -> str:
    content = {key: value for key, value in report.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def approval_of(path: Path, sequences: Collection[str], by: str) -> Approval:
    """For these sequences, or else for all of the report. Each must have passed."""
    path = path / REPORT_FILE if path.is_dir() else path.with_suffix(".json")
    try:
        report = json.loads(path.read_bytes())
        if report["format_version"] != FORMAT_VERSION:
            raise SctError(f"{path} is from a newer sctnode; upgrade")
        if report["sha256"] != report_sha256(report):
            raise SctError(f"{path} was changed after it was written; commission again")
        own = [s for s in report["summaries"] if report["model_sha256"].startswith(s["model"])]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SctError(f"{path} is no commissioning report") from error
    passed = {summary["sequence"] for summary in own if summary["passes"]}
    wanted = set(sequences) or {summary["sequence"] for summary in own}
    if failed := sorted(wanted - passed):
        others = f"; --sequence can name those that did: {', '.join(sorted(passed))}" * bool(passed)
        raise SctError(f"{', '.join(failed)} did not pass in this report{others}")
    return Approval(
        model_sha256=report["model_sha256"],
        curve_sha256=report["curve"]["sha256"],
        sequences=sorted(wanted),
        report_sha256=report["sha256"],
        by=by,
        at=datetime.now(UTC).replace(microsecond=0),
    )
