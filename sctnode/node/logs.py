"""Logging that names no patient."""

import json
import logging
import sys
import warnings
from datetime import UTC, datetime

_FIELDS = "job", "state", "destination", "checks"


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info and record.exc_info[0]:  # only its kind: its text may quote a header
            entry["error"] = record.exc_info[0].__name__
        return json.dumps(entry | {f: vars(record)[f] for f in _FIELDS if f in vars(record)})


def quiet_libraries() -> None:
    """The DICOM libraries quote header values, and the scheduler reports every busy tick."""
    warnings.filterwarnings("ignore", module=r"pydicom|pynetdicom")
    for library in "pydicom", "pynetdicom":
        logging.getLogger(library).propagate = False
    logging.getLogger("apscheduler").setLevel(logging.ERROR)


def log_as_a_service() -> None:
    """One JSON object a line, unless a person is watching."""
    logging.getLogger("sctnode").setLevel(logging.INFO)
    if not sys.stderr.isatty():
        for handler in logging.getLogger().handlers:
            handler.setFormatter(JsonLines())
