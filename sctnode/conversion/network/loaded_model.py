"""A model on its device. It works on arrays, so it runs on a bare GPU box."""

import copy
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from sctnode.config.defaults import TILE_MEMORY_MB
from sctnode.config.errors import one_line
from sctnode.conversion.network.hardware import best_device, has_fast_bfloat16
from sctnode.conversion.network.model_file import SHIPPED_MODEL, load_model
from sctnode.conversion.network.prediction import predict
from sctnode.conversion.network.slice_network import SliceNet
from sctnode.conversion.network.tiles import tiles_at_once

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class LoadedModel:
    """A loaded model, set up for the fastest arithmetic that this machine has.

    Parameters
    ----------
    path
        The model file.
    device
        Where to run. The default is a CUDA GPU if there is one. If it fails, the CPU takes over.
    tile_memory_mb
        How much memory a 3D network may use for the tiles that it converts at once.
    """

    def __init__(
        self,
        path: Path = SHIPPED_MODEL,
        device: torch.device | None = None,
        tile_memory_mb: float = TILE_MEMORY_MB,
    ) -> None:
        self._network, training, self.model_sha256 = load_model(path)
        self.sequences: list[str] = training["sequences"]
        self.patients: list[str] | None = training.get("patients")  # their hashes, if recorded
        self.gives_uncertainty = isinstance(self._network, SliceNet)
        self._tiles_at_once = 1
        if isinstance(self._network, SliceNet):
            self._network.channels_last().fold_normalisation()
        else:
            self._tiles_at_once = tiles_at_once(self._network, tile_memory_mb)
        self._on_cpu = self._network  # This copy takes over if the GPU fails.
        self.gpu_failure = ""
        self.device = device or best_device()
        self._with_fallback(lambda: self._move_to(self.device))

    @property
    def hardware(self) -> str:
        """Say where the network runs, and in which arithmetic."""
        arithmetic = str(self.dtype).removeprefix("torch.")
        is_3d_on_gpu = not isinstance(self._on_cpu, SliceNet) and self.device.type == "cuda"
        if is_3d_on_gpu and has_fast_bfloat16(self.device):
            arithmetic = "bfloat16 with a float32 output layer"
        failure = f", as the GPU failed: {self.gpu_failure}" if self.gpu_failure else ""
        return f"{self.device} in {arithmetic}{failure}"

    def _move_to(self, device: torch.device) -> None:
        self.device = device
        is_fast = isinstance(self._on_cpu, SliceNet) and has_fast_bfloat16(device)
        self.dtype = torch.bfloat16 if is_fast else torch.float32
        self._network = copy.deepcopy(self._on_cpu).to(device, self.dtype)

    def _with_fallback(self, action: Callable[[], Result]) -> Result:
        """Run the action, and again on the CPU if the GPU fails. The GPU is then left alone."""
        try:
            return action()
        except (RuntimeError, AssertionError) as error:
            if self.device.type == "cpu":
                raise
            self.gpu_failure = one_line(error)[:200]
            self._move_to(torch.device("cpu"))
            log.warning("converting on %s", self.hardware)
            return action()

    def convert(
        self, mr: NDArray[np.float32], slab_plane: int | None = None, uncertainty: bool = False
    ) -> list[NDArray[np.float32]]:
        """Convert a normalised MR on the network's grid. The results are as in `predict_planes`."""

        def on_device() -> list[NDArray[np.float32]]:
            volume = torch.from_numpy(mr).to(self.device).to(self.dtype)
            with torch.inference_mode():
                made = predict(self._network, volume, slab_plane, uncertainty, self._tiles_at_once)
            return [result.cpu().numpy() for result in made]

        return self._with_fallback(on_device)
