"""What the commands show on a terminal."""

import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from sctnode.config.errors import SettingsError, one_line
from sctnode.node.queue.states import State
from sctnode.node.web.phrases import (
    decision_in_words,
    label,
    local_time,
    progress_lines,
    without_repeats,
)

Item = TypeVar("Item")
QUIET_SECONDS = 30


def progress(activity: str) -> AbstractContextManager[object]:
    """Show a spinner while the block runs, if a person is watching."""
    if not sys.stderr.isatty():
        return nullcontext()
    from rich.console import Console

    return Console(stderr=True).status(activity)


@contextmanager
def heavy_work(activity: str, needs_mb: int) -> Iterator[None]:
    """Show progress, and get the memory ready for work on volumes."""
    with progress(activity):
        from sctnode.dicom_io.memory import reuse_freed_memory

        reuse_freed_memory(fetch_ahead_mb=needs_mb)
        yield


def track(items: Sequence[Item], activity: str) -> Iterator[Item]:
    """Yield the items, with a progress bar on a terminal, or a line now and then in a log file."""
    if sys.stderr.isatty():
        from rich import console, progress

        yield from progress.track(items, activity, console=console.Console(stderr=True))
        return
    reported_at = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() > reported_at + QUIET_SECONDS:
            print(f"{activity}: {done} of {len(items)}", file=sys.stderr)
            reported_at = time.monotonic()
        yield item


@contextmanager
def counting(activity: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that shows a rising count beside a spinner, if a person is watching."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich.console import Console

    with Console(stderr=True).status(activity) as status:
        yield lambda count: status.update(f"{activity}: {count}")


def require_unused(target: Path) -> None:
    """Two series in one folder, or a file overwritten, could be taken for the wrong patient's."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SettingsError(f"{target} exists and is not an empty folder; name a new one")


def require_new_volume(path: Path, other_than: Path) -> None:
    from sctnode.dicom_io.volumes import is_volume_file

    if (
        path.exists()
        or not is_volume_file(path)
        or path.resolve().is_relative_to(other_than.resolve())
    ):
        raise SettingsError(
            f"{path} must be a new volume file, such as .nii.gz, outside {other_than}"
        )


def print_scans(scans: list[dict[str, Any]]) -> None:
    if scans:
        print(f"{'VERDICT':<8}{'SEQUENCE':<9}{'SERIES':<7}{'IMAGES':<10}DESCRIPTION")
    for scan, repeats in without_repeats(scans):
        images = str(scan["frames"] or "")
        if repeats > 1:
            images = f"{repeats} x {images}"
        columns = f"{scan['verdict']:<8}{scan['sequence']:<9}{one_line(scan['series_number']):<6}"
        print(f"{columns} {images:<9} {one_line(scan['description'])}")
        if scan["choice"]:
            _print_under(f"Sequence from {scan['evidence']}. {scan['choice']}")
        for finding in scan["findings"]:
            _print_under(f"[{label(finding)}] {finding['message']}")


def print_jobs(jobs: list[dict[str, Any]]) -> None:
    print(f"{'JOB':<8}{'STATE':<12}{'RECEIVED':<18}{'FILES':<7}PATIENT ID" if jobs else "No jobs.")
    for job in jobs:
        columns = f"{job['id']:<8}{job['state']:<12}{local_time(job['last_received']):<18}"
        print(f"{columns}{job['instances']:<7}{one_line(job['patient_id'])}")
        for line in progress_lines(job):
            _print_under(line)
        for each in job.get("verifications", ()):
            if each["is_current"]:
                _print_verification(each)
        for decision in job.get("decisions", ()):
            _print_under(decision_in_words(decision))
        if job.get("scans"):
            print()
            print_scans(job["scans"])
    if any(job["state"] == State.HELD for job in jobs):
        print("\nIf held: `sctnode release JOB --reason TEXT`, or `sctnode reject JOB`.")
    if any(job["needs_acknowledgement"] for job in jobs):
        print("\nIf it failed verification: `sctnode acknowledge JOB --reason TEXT`, or withdraw.")


def _print_verification(verification: dict[str, Any]) -> None:
    ct, kind = verification["ct"], "cone-beam CT" if verification["cone_beam"] else "CT"
    plan = ", with the plan" if verification["plan"] else ""
    against = f"Against the {kind} {ct['series_number']} {ct['series_description']}{plan}"
    _print_under(f"{against}: {verification['verdict'] or 'no verdict'}")
    for text in verification["reasons"] + verification["cautions"]:
        _print_under(f"- {text}")


def _print_under(text: str) -> None:
    """Print an indented text. It is wrapped on a terminal, and stays one line for grep."""
    lines = [one_line(text)]
    if sys.stdout.isatty():
        lines = textwrap.wrap(lines[0], shutil.get_terminal_size().columns - 8)
    print(*(f"{'':8}{line}" for line in lines), sep="\n")
