"""The running node: a receiver, one converter, and one sender for each destination."""

import fcntl
import logging
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from pydicom.uid import ImplicitVRLittleEndian

from sctnode.config.errors import SctError
from sctnode.config.settings import Destination, Settings
from sctnode.conversion.findings import Verdict
from sctnode.conversion.pipeline import Pipeline, SyntheticCt
from sctnode.dicom_io.stacks import Stack
from sctnode.dicom_io.staging import staged
from sctnode.node.receiver import Receiver
from sctnode.node.sender import send
from sctnode.node.states import State
from sctnode.node.store import Series, Store

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


@contextmanager
def running_node(settings: Settings) -> Iterator[Store]:
    """Serve until the block ends, then finish the conversion and the sends under way."""
    pipeline = Pipeline(settings.ct)
    with ExitStack() as running:
        running.enter_context(_own_data_dir(settings.node.data_dir))
        store = Store(settings.node.data_dir)
        running.callback(store.close)
        store.resume()
        worker = Worker(settings, store, pipeline)

        scheduler = BackgroundScheduler(
            executors={"default": ThreadPoolExecutor(1 + len(settings.destinations))},
            job_defaults={"max_instances": 1, "coalesce": True, "misfire_grace_time": None},
            timezone="UTC",
        )
        scheduler.add_job(worker.convert_quiet_studies, "interval", seconds=POLL_SECONDS)
        for destination in settings.destinations:
            scheduler.add_job(worker.deliver, "interval", [destination], seconds=POLL_SECONDS)
        scheduler.start(paused=True)
        running.callback(scheduler.shutdown)
        running.callback(worker.stopping.set)

        device = pipeline.generator.device  # loads the model, which then stays loaded
        receiver = Receiver(settings, store)
        receiver.start()
        running.callback(receiver.stop)
        scheduler.resume()
        node = settings.node
        log.info(
            "%s listens on %s port %d, and runs on %s", node.ae_title, node.host, node.port, device
        )
        yield store


@contextmanager
def _own_data_dir(data_dir: Path) -> Iterator[None]:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (data_dir / "lock").open("w")
    except OSError as error:
        raise SctError(f"cannot use node.data_dir {data_dir}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SctError(f"another node is running in {data_dir}") from error
        for pattern in "outbox/.partial-*", "received/*/.partial-*":  # left by a crash
            for leftover in data_dir.glob(pattern):
                shutil.rmtree(leftover)
        yield


class Worker:
    """The scheduler's tasks. Each does what is due and returns."""

    def __init__(self, settings: Settings, store: Store, pipeline: Pipeline) -> None:
        self._settings, self._store, self._pipeline = settings, store, pipeline
        self.stopping = threading.Event()

    def convert_quiet_studies(self) -> None:
        quiet_seconds = self._settings.node.quiet_seconds
        while not self.stopping.is_set() and (job := self._store.start_conversion(quiet_seconds)):
            job_id, files = job
            try:
                self._convert(job_id, files)
            except Exception as error:  # one study must not stop the others
                # The log gets only the kind of error, as its text may quote the header.
                log.error("job %d: %s; see `sctnode jobs`", job_id, type(error).__name__)
                reason = f"{type(error).__name__}: {error}. Push the study again to retry."
                self._store.end_without_ct(job_id, State.FAILED, reason)

    def _convert(self, job_id: int, files: list[Path]) -> None:
        outcome = self._pipeline.convert(files)
        if outcome.ct:
            self._queue(job_id, outcome.ct)
            return
        state = State.HELD if outcome.verdict == Verdict.HOLD else State.IGNORED
        checks = [finding.check for finding in outcome.chosen.obstacles] if outcome.chosen else []
        log.warning("job %d: no CT, because of %s", job_id, ", ".join(dict.fromkeys(checks)))
        self._store.end_without_ct(job_id, state, outcome.reason)

    def _queue(self, job_id: int, ct: SyntheticCt) -> None:
        """Write the CT to the outbox, once for each equipment identity that still needs it."""
        assert isinstance(ct.source, Stack)
        served = self._store.destinations_served(job_id, ct.source.fingerprint)
        waiting = [d for d in self._settings.destinations if d.ae_title not in served]
        written = {}
        for identity in {destination.identity for destination in waiting}:
            folder = f"outbox/{job_id}-{uuid.uuid4().hex[:12]}"
            with staged(self._store.data_dir / folder) as draft:
                # Every destination must take implicit VR, so the stored bytes go out unchanged.
                uid = ct.write_dicom(draft, identity, ImplicitVRLittleEndian)
            written[identity] = Series(uid, folder)
        series = {destination.ae_title: written[destination.identity] for destination in waiting}
        if not self._store.queue_ct(job_id, ct.source.fingerprint, series):
            for outdated in written.values():
                shutil.rmtree(self._store.data_dir / outdated.folder)

    def deliver(self, destination: Destination) -> None:
        title = destination.ae_title
        while not self.stopping.is_set() and (delivery := self._store.due_delivery(title)):
            try:
                files = sorted((self._store.data_dir / delivery.folder).iterdir())
                warning = send(files, self._settings.node.ae_title, destination)
            except Exception as error:  # whatever went wrong, the series is sent again
                log.warning("job %d: sending to %s failed: %s", delivery.job_id, title, error)
                self._store.delivery_failed(delivery, str(error))
            else:
                log.info("job %d: %s has %d slices %s", delivery.job_id, title, len(files), warning)
                self._store.delivery_succeeded(delivery, warning)
