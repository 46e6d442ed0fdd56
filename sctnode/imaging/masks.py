"""Growing masks and dropping their specks, on plain arrays."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray

from sctnode.imaging.intensity import AIR_HU

FAINTEST_SKIN_HU = -600


def dilate(mask: NDArray[np.bool_], by_voxels: ArrayLike = 1) -> NDArray[np.bool_]:
    """Grow a mask along each axis, diagonals included. This is much faster than scipy's filters."""
    for axis, wanted in enumerate(np.broadcast_to(by_voxels, mask.ndim)):
        grown = 0
        while grown < wanted:
            step = min(grown + 1, wanted - grown)  # A longer step could leave holes.
            before, mask = np.moveaxis(mask, axis, 0), mask.copy()
            after = np.moveaxis(mask, axis, 0)
            after[step:] |= before[:-step]
            after[:-step] |= before[step:]
            grown += step
    return mask


def erode(mask: NDArray[np.bool_], by_voxels: ArrayLike = 1) -> NDArray[np.bool_]:
    """Shrink a mask, but not from the edges of its array."""
    return ~dilate(~mask, by_voxels)


def largest_parts(mask: NDArray[np.bool_], least_share: float = 0.01) -> NDArray[np.bool_]:
    """Drop the specks: connected parts under this share of the largest."""
    labelled = sitk.ConnectedComponent(sitk.GetImageFromArray(mask.view(np.uint8)))
    parts = sitk.GetArrayViewFromImage(labelled)
    # Counting runs of voxels along the rows is much faster than counting single ones.
    starts = np.flatnonzero(np.append(True, parts.ravel()[1:] != parts.ravel()[:-1]))
    part_of_run, lengths = parts.ravel()[starts], np.diff(starts, append=parts.size)
    sizes = np.bincount(part_of_run, lengths)
    sizes[0] = 0
    is_large = sizes > least_share * sizes.max()
    return np.asarray(is_large[part_of_run].repeat(lengths).reshape(mask.shape))


def clean_air(hu: NDArray[np.float32]) -> NDArray[np.float32]:
    """Turn ghosts and noise away from the body into exact air, in place."""
    hu[~dilate(largest_parts(hu > FAINTEST_SKIN_HU))] = AIR_HU
    return hu.clip(min=AIR_HU, out=hu)
