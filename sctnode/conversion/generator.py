"""From an MR volume to HU: the network runs on every slice of three planes, which then vote."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import avg_pool2d

from sctnode.conversion import grid
from sctnode.conversion.grid import AIR_HU
from sctnode.conversion.head import (
    POOL_MM,
    SIGNAL_THRESHOLD,
    head_points_mm,
    largest_parts,
    standard_image,
)
from sctnode.conversion.model_file import SHIPPED_MODEL, load_model
from sctnode.conversion.network import best_device, has_fast_bfloat16
from sctnode.dicom_io.volumes import require_sane_size

CROP_MARGIN_MM = 8
SLAB_BELOW_MM = 40  # a thinner volume has too little context across its slices
SKIN_HU = -600


class Generator:
    """A loaded model, set up for the fastest arithmetic that this machine has."""

    def __init__(self, path: Path = SHIPPED_MODEL, device: torch.device | None = None) -> None:
        self.device = device or best_device()
        self.dtype = torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32
        network, self.model_sha256 = load_model(path)
        network.fold_normalisation()
        self._network = network.channels_last().to(self.device, self.dtype)

    def generate(self, mr: sitk.Image) -> sitk.Image:
        """HU at 1 mm on a grid around the head: axial, or for a slab in its own plane."""
        require_sane_size(mr.GetSize(), mr.GetSpacing())
        mr = standard_image(mr)
        thin_axis = int(grid.extent_mm(mr).argmin())
        if grid.extent_mm(mr)[thin_axis] < SLAB_BELOW_MM:
            spacing_mm = np.where(np.arange(3) == thin_axis, mr.GetSpacing(), 1.0)
            target = grid.grid_around(
                grid.corners_mm(mr), mr.GetOrigin(), spacing_mm, mr.GetDirection()
            )
            planes = [2 - thin_axis]
        else:
            target, planes = grid.grid_around(_head_box_mm(mr), mr.GetOrigin(), 1.0), [0, 1, 2]
        volume = torch.from_numpy(sitk.GetArrayFromImage(grid.resample(mr, target)))
        with torch.inference_mode():
            volume = volume.to(self.device, self.dtype)
            votes = [self._predict_plane(volume, plane) for plane in planes]
            hu = _fuse(votes) if len(votes) == 3 else votes[0]
        return grid.image_like(_clean_air(hu.cpu().numpy()), target)

    def _predict_plane(self, volume: Tensor, plane: int) -> Tensor:
        slices = volume.movedim(plane, 0).contiguous()[:, None]
        batch = 64 if self.device.type == "cuda" else 6  # on a CPU, what fits its cache
        hu = torch.full(slices.shape, float(AIR_HU), device=self.device)
        for mr_batch, hu_batch in zip(slices.split(batch), hu.split(batch), strict=True):
            signal = avg_pool2d(mr_batch.float(), POOL_MM, ceil_mode=True) > SIGNAL_THRESHOLD
            if signal.any():
                rows, columns = (_span(signal.any(dim=(0, 1, other))) for other in (3, 2))
                hu_batch[..., rows, columns] = self._network(mr_batch[..., rows, columns])[0]
        return hu[:, 0].movedim(0, plane)


@cache
def shipped_generator() -> Generator:
    return Generator()


def _head_box_mm(mr: sitk.Image) -> NDArray[np.float64]:
    """Two opposite corners of an axial box that holds the head and some air."""
    points, corners = head_points_mm(mr, SIGNAL_THRESHOLD), grid.corners_mm(mr)
    box = np.stack([points.min(axis=0) - CROP_MARGIN_MM, points.max(axis=0) + CROP_MARGIN_MM])
    reach_mm = max(mr.GetSpacing()) // 2  # thick slices reach well past their centres
    return np.asarray(box.clip(corners.min(axis=0) - reach_mm, corners.max(axis=0) + reach_mm))


def _span(signal: Tensor) -> slice:
    """The pixels that hold a line of pooled signal, with a margin."""
    first, last = (POOL_MM * signal.nonzero()[[0, -1], 0]).tolist()
    start = max(first - CROP_MARGIN_MM, 0)
    # Few different sizes, as the CPU's convolutions are compiled for each.
    return slice(start, start + 16 * math.ceil((last + POOL_MM + CROP_MARGIN_MM - start) / 16))


def _fuse(votes: list[Tensor]) -> Tensor:
    """The median: a plane that grazes the skull is outvoted by the two that cross it."""
    for plane, vote in enumerate(votes):
        # Each slice was judged alone. Averaging it with its neighbours removes the stripes.
        slices = vote.movedim(plane, 0)
        slices[1:-1] = (slices[:-2] + slices[2:]).add_(slices[1:-1]).div_(3)
    a, b, c = votes
    return c.clamp(torch.minimum(a, b), torch.maximum(a, b))


def _clean_air(hu: NDArray[np.float32]) -> NDArray[np.float32]:
    """Turn ghosts and noise away from the body into exact air."""
    near_body = ndimage.maximum_filter(largest_parts(hu > SKIN_HU), 3)
    return np.where(near_body, np.maximum(hu, AIR_HU), np.float32(AIR_HU))
