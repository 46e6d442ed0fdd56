"""Memory for volumes. Fresh pages from the system can take a quarter of a conversion's time."""

import ctypes
import threading

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # These are from glibc's malloc.h.


def reuse_freed_memory(fetch_ahead_mb: int = 0) -> None:
    """Have the C library keep the memory of each volume that is freed, and use it for the next.

    Parameters
    ----------
    fetch_ahead_mb
        So much is fetched from the system now, by a core that would idle during the imports.
    """
    c_library = ctypes.CDLL(None)
    c_library.mallopt(_M_MMAP_MAX, 0)
    c_library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    c_library.mallopt(_M_ARENA_MAX, 1)
    threading.Thread(target=np.ones, args=[fetch_ahead_mb << 20, np.uint8]).start()


def give_back_freed_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)
