"""Conversion in a child process, so that a crash or a lack of memory costs one job at most."""

import logging
import multiprocessing
import signal
import warnings
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from sctnode.config.errors import SctError
from sctnode.config.settings import Settings
from sctnode.conversion.device import hide_gpu
from sctnode.dicom_io.memory import give_back_freed_memory, reuse_freed_memory
from sctnode.dicom_io.processes import end_with_parent
from sctnode.node.logs import cause_of, log_as_a_service, quiet_libraries
from sctnode.node.queue.conversions import Result, Task
from sctnode.node.queue.states import State

log = logging.getLogger(__name__)

LOADING_SECONDS = 300
IDLE_SECONDS = 30


class ConversionCrashed(SctError):
    """The conversion gave no verdict, and may work another time."""


class _Ready(NamedTuple):
    hashes: list[str]  # Those of the models and curves that the child has loaded.
    hardware: str


class ConverterProcess:
    """One child process. It refuses models and curves other than those of `hashes`, if given."""

    def __init__(self, settings: Settings, hashes: Sequence[str] = ()) -> None:
        self._settings, self.hashes = settings, list(hashes)
        self._process: BaseProcess | None = None
        self._has_crashed_on_gpu = self._is_storing = False
        self.hardware = ""

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.is_alive()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA and threads do not survive a fork.
        self._pipe, childs_end = context.Pipe()
        settings = self._settings
        avoids_gpu = self._has_crashed_on_gpu and settings.ct.device != "cuda"
        arguments = settings, childs_end, avoids_gpu, log.getEffectiveLevel()
        process = context.Process(target=_main, args=arguments)
        process.start()
        self._process, self._is_storing = process, False
        childs_end.close()
        try:
            answer = self._answer(LOADING_SECONDS)
            if isinstance(answer, SctError):
                raise answer
            if self.hashes and answer.hashes != self.hashes:
                raise SctError("the model or the calibration has changed; restart the node")
        except BaseException:
            self.stop()
            raise
        self.hashes = answer.hashes
        self._note_hardware(answer.hardware)

    def restart_if_dead(self) -> None:
        if not self.is_alive:
            try:
                self.start()
            except SctError as error:
                raise SctError(f"the converter cannot start: {error}") from error

    def convert(self, task: Task) -> Result:
        with suppress(OSError):  # If the process has died, `_answer` says how.
            self._pipe.send(task)
        try:
            result, hardware = self._answer(self._settings.node.max_conversion_seconds)
        except ConversionCrashed:
            self._has_crashed_on_gpu |= self.hardware.startswith("cuda")
            raise
        self._is_storing = True
        self._note_hardware(hardware)
        if isinstance(result, ConversionCrashed):
            self.wait_until_stored()
            raise result
        assert isinstance(result, Result)
        return result

    def wait_until_stored(self) -> None:
        """After it has given a result, the child stores what a review and a release will need."""
        if self._is_storing:
            self._is_storing = False
            self._answer(self._settings.node.max_conversion_seconds)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()

    def _answer(self, seconds: float) -> Any:
        with suppress(EOFError, OSError):  # The process has died, and its exit code says how.
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            self.stop()
            raise ConversionCrashed(f"it took over {seconds:g} s")
        self.stop()
        assert self._process
        code = self._process.exitcode or 0
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        how = signal.Signals(-code).name if code < 0 else f"status {code}"
        raise ConversionCrashed(f"the converter ended with {how}{hint}")

    def _note_hardware(self, hardware: str) -> None:
        if self._has_crashed_on_gpu and not hardware.startswith("cuda"):
            hardware += ", as the converter crashed on the GPU"
        if self.hardware not in ("", hardware):
            log.warning("now converting on %s", hardware)
        self.hardware = hardware


def begin_worker_process(log_level: int) -> None:
    """Call this first in a child process that works on images for the node."""
    end_with_parent()
    for number in signal.SIGINT, signal.SIGTERM:  # The node lets it finish, and then ends it.
        signal.signal(number, signal.SIG_IGN)
    with suppress(OSError):  # Where this is allowed, the kernel kills the child before the node.
        Path("/proc/self/oom_score_adj").write_text("1000")
    logging.basicConfig(level=logging.ERROR)
    quiet_libraries()
    log_as_a_service(log_level)
    warnings.simplefilter("ignore")


def _main(settings: Settings, parent: Connection, avoids_gpu: bool, log_level: int) -> None:
    """The child answers that it is ready or why it is not, and then each task with its result."""
    reuse_freed_memory()
    begin_worker_process(log_level)
    if avoids_gpu:
        hide_gpu()
        settings = settings.with_ct(device="cpu")
    with suppress(EOFError, ConnectionError):  # The node has ended.
        _serve(settings, parent)


def _serve(settings: Settings, parent: Connection) -> None:
    from sctnode.node.converter.worker import Worker  # Only this process loads torch.

    try:
        worker = Worker(settings)
    except SctError as error:
        parent.send(error)
        return
    parent.send(_Ready(worker.hashes, worker.hardware))
    while True:
        if not parent.poll(IDLE_SECONDS):
            give_back_freed_memory()
        task = parent.recv()
        result: Result | ConversionCrashed
        try:
            result = worker.convert(task)
        except (MemoryError, OSError, RuntimeError) as error:  # This may be the machine's fault.
            result = ConversionCrashed(cause_of(error))
        except Exception as error:
            detail = error if isinstance(error, SctError) else f"{type(error).__name__}: {error}"
            result = Result(
                State.FAILED, f"It cannot be converted: {detail}.", cause=cause_of(error)
            )
        parent.send((result, worker.hardware))
        try:
            worker.keep_for_review()
        except Exception as error:  # The job goes on, and they are computed again when needed.
            message = "job %d: its results could not be stored: %s"
            log.error(message, task.job_id, cause_of(error), extra={"job": task.job_id})
        parent.send(None)
