"""Work in child processes: to use every core, and to outlive a decoder that crashes."""

import faulthandler
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERS = min(len(os.sched_getaffinity(0)), 8)


def in_processes(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`. Raises BrokenProcessPool if a child dies."""
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork"), _start_child) as pool:
        yield from pool.map(function, items, chunksize=len(items) // (8 * WORKERS) + 1)


def end_with_parent() -> None:
    """Called in a child process, which would otherwise outlive a parent that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start_child() -> None:
    end_with_parent()
    faulthandler.disable()  # a crash here is the parent's to report
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # native decoders print their complaints
