"""Work in threads and child processes: to use every core, and to outlive a crashing decoder."""

import faulthandler
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERS = min(len(os.sched_getaffinity(0)), 8)


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], most: int = WORKERS
) -> list[Result]:
    """Work like `map` on every core. That pays where numpy, scipy or ITK do most of the work."""
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(min(most, WORKERS)) as pool:
        return list(pool.map(function, items))


def in_processes(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Work like `map`, and raise BrokenProcessPool if a child dies.

    The children come from a fork server, because a fork of a process that has threads can inherit
    a lock that is held, and hang.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sctnode.dicom_io.reading.pixels"])
    share = len(items) // WORKERS + 1
    # Each child has a pool of its own. In a shared one, a child that dies can leave a lock held,
    # and the others then wait for ever.
    with ExitStack() as pools:
        results = [
            pools.enter_context(ProcessPoolExecutor(1, context, _start_child)).map(
                function, items[first : first + share], chunksize=share // 8 + 1
            )
            for first in range(0, len(items), share)
        ]
        yield from chain.from_iterable(results)


def end_with_parent() -> None:
    """Call this in a child process, which would otherwise outlive a parent that is killed."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start_child() -> None:
    end_with_parent()
    faulthandler.disable()  # The parent reports a crash.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Native decoders print their complaints.
