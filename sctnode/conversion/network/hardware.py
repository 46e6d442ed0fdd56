"""Where the networks run, and in which arithmetic."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

Item = TypeVar("Item")


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))


class ProductsInFloat32(TorchFunctionMode):
    """Multiplies bfloat16 matrices by way of float32. Emulating bfloat16 is ten times slower."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.Tensor.matmul, torch.addmm):
            return function(*(matrix.float() for matrix in args), **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


def for_each(action: Callable[[Item], None], items: Iterable[Item], device: torch.device) -> None:
    """Run inference on each item. On a CPU, each core takes whole items.

    Cores that share each convolution must wait for each other thousands of times in a head.
    """
    is_mixed = torch.is_autocast_enabled(device.type)

    def infer(item: Item) -> None:
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, is_mixed):
            action(item)

    cores = torch.get_num_threads() if device.type == "cpu" else 1
    list((_one_thread_a_core(cores, os.getpid()).map if cores > 1 else map)(infer, items))


@cache  # Each thread keeps its compiled convolutions. A forked process needs its own threads.
def _one_thread_a_core(cores: int, process_id: int) -> ThreadPoolExecutor:
    all_started = threading.Barrier(cores)

    def keep_to_one_core(_: int) -> None:
        torch.get_num_threads()  # A thread's first call would undo the next line.
        torch.set_num_threads(1)
        all_started.wait()

    pool = ThreadPoolExecutor(cores)
    list(pool.map(keep_to_one_core, range(cores)))
    torch.set_num_threads(cores)  # The last setting is the default for all later threads.
    return pool
