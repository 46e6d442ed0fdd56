"""The queue in SQLite: jobs, their instances and their deliveries."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sctnode.config.errors import SctError
from sctnode.node.states import TRANSITIONS, State

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
QUEUE_FILE = "queue.sqlite"
MAX_CONVERSION_ATTEMPTS = 3
MAX_RETRY_SECONDS = 60
_CURRENT_DELIVERIES = """
    deliveries JOIN jobs ON jobs.id = job_id
    AND jobs.stack_fingerprint = deliveries.stack_fingerprint
"""


class Series(NamedTuple):
    uid: str
    folder: str  # below the data directory


class Delivery(NamedTuple):
    id: int
    job_id: int
    folder: str
    attempts: int


class Store:
    """Safe to share between threads. Every change is on the disk when its method returns."""

    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir
        self._lock = threading.Lock()
        path = data_dir / QUEUE_FILE
        try:
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version not in (0, FORMAT_VERSION):
                raise SctError(f"{path} has format {version}, from a newer sctnode; upgrade")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            if version == 0:
                schema = Path(__file__).with_name("schema.sql").read_text()
                self._db.executescript(f"BEGIN; {schema} COMMIT;")
        except sqlite3.Error as error:
            raise SctError(f"cannot open the queue {path}: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            yield self._db

    def _state(self, job_id: int) -> State:
        return State(
            self._db.execute("SELECT state FROM jobs WHERE id = ?", [job_id]).fetchone()[0]
        )

    def _move(self, job_id: int, new: State, reason: str = "") -> None:
        old = self._state(job_id)
        if new not in TRANSITIONS[old]:
            raise ValueError(f"job {job_id} cannot go from {old} to {new}")
        self._db.execute(
            "UPDATE jobs SET state = ?, reason = ? WHERE id = ?", [new, reason, job_id]
        )
        log.info("job %d: %s", job_id, new)

    def add_instance(self, study_uid: str, patient_id: str, source: str, file: str) -> None:
        """Record a stored file. A repeat of a known one reopens only a failed job."""
        with self._transaction() as db:
            db.execute(
                "INSERT OR IGNORE INTO jobs (study_uid, patient_id, source, state, last_received)"
                " VALUES (?, ?, ?, ?, ?)",
                [study_uid, patient_id, source, State.RECEIVING, time.time()],
            )
            job = db.execute(
                "SELECT id, state FROM jobs WHERE study_uid = ?", [study_uid]
            ).fetchone()
            is_new = db.execute("INSERT OR IGNORE INTO instances VALUES (?, ?)", [job["id"], file])
            if is_new.rowcount or job["state"] in (State.RECEIVING, State.FAILED):
                db.execute(
                    "UPDATE jobs SET last_received = ?, attempts = 0 WHERE id = ?",
                    [time.time(), job["id"]],
                )
                if job["state"] != State.RECEIVING:
                    self._move(job["id"], State.RECEIVING)

    def resume(self) -> None:
        """After a restart: queue interrupted conversions again, and wait for late instances."""
        with self._transaction() as db:
            interrupted = db.execute("SELECT id FROM jobs WHERE state = ?", [State.CONVERTING])
            for (job_id,) in interrupted.fetchall():
                self._move(job_id, State.RECEIVING)
            db.execute(
                "UPDATE jobs SET last_received = ? WHERE state = ?", [time.time(), State.RECEIVING]
            )

    def start_conversion(self, quiet_seconds: float) -> tuple[int, list[Path]] | None:
        """Take the job that has been quiet longest, and return it with its files."""
        with self._transaction() as db:
            for job_id, attempts in db.execute(
                "SELECT id, attempts FROM jobs WHERE state = ? AND last_received <= ?"
                " ORDER BY last_received",
                [State.RECEIVING, time.time() - quiet_seconds],
            ).fetchall():
                if attempts >= MAX_CONVERSION_ATTEMPTS:
                    reason = f"The node stopped {attempts} times while converting this study."
                    self._move(job_id, State.FAILED, reason)
                    continue
                db.execute("UPDATE jobs SET attempts = attempts + 1 WHERE id = ?", [job_id])
                self._move(job_id, State.CONVERTING)
                files = db.execute("SELECT file FROM instances WHERE job_id = ?", [job_id])
                return job_id, [self.data_dir / file for (file,) in files]
        return None

    def end_without_ct(self, job_id: int, state: State, reason: str) -> None:
        with self._transaction():
            if self._state(job_id) == State.CONVERTING:  # or more has arrived meanwhile
                self._move(job_id, state, reason)

    def destinations_served(self, job_id: int, stack_fingerprint: str) -> set[str]:
        """Those that have a CT of this stack already, delivered or waiting."""
        with self._transaction() as db:
            rows = db.execute(
                "SELECT destination FROM deliveries WHERE job_id = ? AND stack_fingerprint = ?",
                [job_id, stack_fingerprint],
            )
            return {destination for (destination,) in rows}

    def queue_ct(self, job_id: int, stack_fingerprint: str, series: Mapping[str, Series]) -> bool:
        """Queue each destination's series. Return False if more has arrived meanwhile."""
        with self._transaction() as db:
            if self._state(job_id) != State.CONVERTING:
                return False
            db.executemany(
                "INSERT INTO deliveries"
                " (job_id, stack_fingerprint, destination, series_uid, folder)"
                " VALUES (?, ?, ?, ?, ?)",
                [(job_id, stack_fingerprint, title, *each) for title, each in series.items()],
            )
            db.execute(
                "UPDATE jobs SET stack_fingerprint = ? WHERE id = ?", [stack_fingerprint, job_id]
            )
            self._move(job_id, State.SENDING)
            self._finish_if_delivered(job_id)
            return True

    def due_delivery(self, destination: str) -> Delivery | None:
        with self._transaction() as db:
            row = db.execute(
                f"SELECT deliveries.id, job_id, folder, deliveries.attempts"
                f" FROM {_CURRENT_DELIVERIES} WHERE state = ? AND destination = ?"
                " AND delivered IS NULL AND next_attempt <= ? ORDER BY next_attempt, job_id",
                [State.SENDING, destination, time.time()],
            ).fetchone()
            return Delivery(*row) if row else None

    def delivery_succeeded(self, delivery: Delivery, warning: str) -> None:
        with self._transaction() as db:
            db.execute(
                "UPDATE deliveries SET delivered = ?, message = ?, attempts = attempts + 1"
                " WHERE id = ?",
                [time.time(), warning, delivery.id],
            )
            self._finish_if_delivered(delivery.job_id)

    def delivery_failed(self, delivery: Delivery, message: str) -> None:
        wait_seconds = min(2**delivery.attempts, MAX_RETRY_SECONDS)
        with self._transaction() as db:
            db.execute(
                "UPDATE deliveries SET next_attempt = ?, message = ?, attempts = attempts + 1"
                " WHERE id = ?",
                [time.time() + wait_seconds, message, delivery.id],
            )

    def _finish_if_delivered(self, job_id: int) -> None:
        waiting = self._db.execute(
            f"SELECT 1 FROM {_CURRENT_DELIVERIES} WHERE job_id = ? AND delivered IS NULL", [job_id]
        ).fetchone()
        if not waiting and self._state(job_id) == State.SENDING:
            self._move(job_id, State.DELIVERED)

    def jobs(self) -> list[dict[str, Any]]:
        """Every job, oldest first, with the CTs that were delivered or are waiting."""
        with self._transaction() as db:
            db.execute("BEGIN")  # one view of both tables, while a node writes to them
            jobs = {
                row["id"]: {**row, "deliveries": []}
                for row in db.execute(
                    "SELECT id, state, reason, patient_id, study_uid, source, last_received,"
                    " stack_fingerprint, (SELECT count(*) FROM instances WHERE job_id = id)"
                    " AS instances FROM jobs ORDER BY id"
                )
            }
            for row in db.execute(
                "SELECT job_id, destination, series_uid, deliveries.attempts, delivered, message"
                " FROM deliveries JOIN jobs ON jobs.id = job_id WHERE delivered IS NOT NULL"
                " OR jobs.stack_fingerprint = deliveries.stack_fingerprint ORDER BY deliveries.id"
            ):
                delivery = dict(row)
                jobs[delivery.pop("job_id")]["deliveries"].append(delivery)
            return list(jobs.values())
