"""Arithmetic on large images, a few slices at a time.

Those stay in the cache, need no second copy of the whole image, and keep every core busy.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from sctnode.dicom_io.processes import in_threads

Result = TypeVar("Result")
VOXELS_AT_ONCE, MOST_SLICES = 2**20, 8


def slabs_of(image: sitk.Image) -> list[slice]:
    columns, rows, depth = image.GetSize()
    step = min(VOXELS_AT_ONCE // (columns * rows) + 1, MOST_SLICES)
    return [slice(first, min(first + step, depth)) for first in range(0, depth, step)]


def for_slabs(function: Callable[..., Result], *images: sitk.Image) -> list[Result]:
    """Call the function with the arrays of each slab of the images, which lie on one grid."""
    arrays = [sitk.GetArrayViewFromImage(image) for image in images]
    return in_threads(lambda slab: function(*(a[slab] for a in arrays)), slabs_of(images[0]))


def map_voxels(function: Callable[..., NDArray[Any]], *images: sitk.Image) -> sitk.Image:
    """Make an image by a function that computes each voxel from that voxel of the images."""
    arrays = [sitk.GetArrayViewFromImage(image) for image in images]
    return from_slabs(lambda slab: function(*(a[slab] for a in arrays)), images[0])


def from_slabs(voxels_in: Callable[[slice], NDArray[Any]], grid: sitk.Image) -> sitk.Image:
    """Make an image on this grid from the voxels of each slab. True and False become 1 and 0."""

    def piece(slab: slice) -> sitk.Image:
        voxels = voxels_in(slab)
        return sitk.GetImageFromArray(voxels.view(np.uint8) if voxels.dtype == bool else voxels)

    image, writing = sitk.Image(grid.GetSize(), piece(slice(0, 1)).GetPixelID()), threading.Lock()

    def fill(slab: slice) -> None:
        made = piece(slab)
        with writing:
            image[:, :, slab] = made

    in_threads(fill, slabs_of(grid))
    image.CopyInformation(grid)
    return image
