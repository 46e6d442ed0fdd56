"""What the commands show on a terminal."""

import sys
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sctnode.config.errors import SettingsError, one_line

if TYPE_CHECKING:
    from rich.console import Console


def progress(activity: str) -> AbstractContextManager[object]:
    if not sys.stderr.isatty():
        return nullcontext()
    return console().status(activity)


def console() -> "Console":
    from rich.console import Console

    return Console(stderr=True)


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
    for scan in scans:
        name = scan["description"]
        if scan["frames"]:
            name = f"series {scan['series_number']}, {scan['frames']} image(s): {name}"
        print(f"{scan['verdict']:<8}{scan['sequence']:<6}{one_line(name)}")
        for finding in scan["findings"]:
            status = ", noted" if finding["effect"] == "convert" else ""
            status = ", accepted" if finding["accepted"] else status
            print(f"{'':8}[{finding['check']}{status}] {one_line(finding['message'])}")


def print_jobs(jobs: list[dict[str, Any]]) -> None:
    print(f"{'JOB':<6}{'STATE':<12}{'RECEIVED':<18}{'FILES':<7}PATIENT ID" if jobs else "No jobs.")
    for job in jobs:
        received = f"{datetime.fromtimestamp(job['last_received']):%Y-%m-%d %H:%M}"
        patient_id = one_line(job["patient_id"])
        print(f"{job['id']:<6}{job['state']:<12}{received:<18}{job['instances']:<7}{patient_id}")
        if job["reason"]:
            print(f"{'':6}{one_line(job['reason'])}")
        for delivery in job["deliveries"]:
            waiting = f"waiting after {delivery['attempts']} attempt(s)"
            status = f"has series {delivery['series_uid']}" if delivery["delivered"] else waiting
            line = f"{delivery['destination']} {status}: {delivery['message']}".removesuffix(": ")
            print(f"{'':6}{one_line(line)}")
