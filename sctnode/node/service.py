"""The running node: a receiver, one converter, and one sender for each destination."""

import logging
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from sctnode.config.settings import Settings
from sctnode.node import deliveries, jobs, retention
from sctnode.node.converter import ConversionCrashed, Converter
from sctnode.node.data_dir import own_data_dir
from sctnode.node.listener import Listener
from sctnode.node.metrics import Counters
from sctnode.node.receiver import Receiver
from sctnode.node.sender import Sender
from sctnode.node.states import State
from sctnode.node.store import Store
from sctnode.node.web import serving_status

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
RETENTION_SECONDS = 5
DRAIN_SECONDS = 30


@contextmanager
def running_node(settings: Settings) -> Iterator[Store]:
    """Serve until the block ends, then give the work under way some time to finish."""
    node, counters = settings.node, Counters()
    senders = [Sender(node, destination) for destination in settings.destinations]
    with ExitStack() as running:
        running.enter_context(own_data_dir(node.data_dir))
        store = running.enter_context(closing(Store(node.data_dir)))
        converter = Converter(settings)
        running.callback(converter.stop)
        running.enter_context(serving_status(settings, counters, converter))

        receiver = Receiver(node, store, counters)
        _recover(store, settings, receiver)
        listener = Listener(settings, counters, receiver.handlers)
        tasks = Tasks(store, converter, counters)
        scheduler = BackgroundScheduler(
            executors={"default": ThreadPoolExecutor(2 + len(senders))},
            job_defaults={"max_instances": 1, "coalesce": True, "misfire_grace_time": None},
            timezone="UTC",
        )
        every = partial(scheduler.add_job, trigger="interval")
        every(tasks.convert, seconds=POLL_SECONDS)
        every(partial(retention.delete_expired, store, node), seconds=RETENTION_SECONDS)
        for sender in senders:
            every(partial(tasks.deliver, sender), seconds=POLL_SECONDS)
        scheduler.start()
        place = f"{node.host} port {node.port}"
        log.info("%s listens on %s, and converts on %s", node.ae_title, place, converter.hardware)
        try:
            yield store
        finally:
            log.info("stopping")
            tasks.stopping.set()
            # What is broken off is resumed at the next start.
            break_off = [threading.Timer(DRAIN_SECONDS, s.abandon) for s in senders]
            break_off.append(threading.Timer(DRAIN_SECONDS, converter.stop))
            for timer in break_off:
                timer.start()
                running.callback(timer.cancel)
            listener.stop(deadline=time.monotonic() + DRAIN_SECONDS)
            scheduler.shutdown()


def _recover(store: Store, settings: Settings, receiver: Receiver) -> None:
    """Pick up after a crash or a stop."""
    retention.empty_trash(store)
    jobs.resume(store, settings.node.quiet_seconds, receiver.unfinished_seconds)
    deliveries.resume(store, [destination.ae_title for destination in settings.destinations])


class Tasks:
    """What the scheduler runs. Each does what is due and returns."""

    def __init__(self, store: Store, converter: Converter, counters: Counters) -> None:
        self._store, self._converter, self._counters = store, converter, counters
        self.stopping = threading.Event()

    def convert(self) -> None:
        while not self.stopping.is_set():
            if not self._converter.is_ready():
                self.stopping.wait(10)
            elif task := jobs.start_conversion(self._store):
                self._convert(task)
            else:
                return

    def _convert(self, task: jobs.Task) -> None:
        job_id, about = task.job_id, {"job": task.job_id}
        try:
            with self._counters.stage_seconds.labels("convert").time():
                result = self._converter.convert(task)
        except ConversionCrashed as error:
            if not self.stopping.is_set():
                # The cause goes to the queue and not the log, as its text may quote a header.
                log.error("job %d: its conversion broke off", job_id, extra=about)
                self._counters.failures.labels("convert").inc()
                jobs.conversion_crashed(self._store, job_id, str(error))
            return
        if not jobs.finish_conversion(self._store, job_id, result):
            for folder in {series.folder for series in result.series.values()}:
                shutil.rmtree(self._store.data_dir / folder)
        elif result.state == State.HELD:
            checks = result.held_by
            log.warning(
                "job %d: held by %s", job_id, ", ".join(checks), extra=about | {"checks": checks}
            )
        elif result.state == State.FAILED:
            log.error("job %d: failed; see `sctnode jobs %d`", job_id, job_id, extra=about)
            self._counters.failures.labels("convert").inc()

    def deliver(self, sender: Sender) -> None:
        title, store = sender.destination.ae_title, self._store
        while not self.stopping.is_set() and (delivery := deliveries.due_delivery(store, title)):
            job_id, started = delivery.job_id, time.monotonic()
            about = {"job": job_id, "destination": title}
            try:
                files = sorted((store.data_dir / delivery.folder).iterdir())
                warning = sender.send(files, partial(deliveries.begin_sending, store, delivery))
            except Exception as error:  # whatever went wrong, the series is sent again
                log.warning("job %d: sending to %s failed: %s", job_id, title, error, extra=about)
                self._counters.failures.labels("send").inc()
                deliveries.delivery_failed(store, delivery, str(error))
            else:
                message = f"job {job_id}: {title} has {len(files)} file(s) {warning}".strip()
                log.log(logging.WARNING if warning else logging.INFO, "%s", message, extra=about)
                self._counters.stage_seconds.labels("send").observe(time.monotonic() - started)
                deliveries.delivery_succeeded(store, delivery, warning)
