"""The grid on which an MR is converted, and where it has no data."""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from sctnode.imaging import grid
from sctnode.imaging.head import head_points_mm, slab_axis
from sctnode.imaging.intensity import SIGNAL_THRESHOLD
from sctnode.imaging.masks import dilate, erode

CROP_MARGIN_MM = 8
BLANK_WIDTH_MM = 14  # No bone is so wide, so one that has no signal at all is not taken for blank.


def network_input(mr: sitk.Image, voxel_mm: Sequence[float]) -> sitk.Image:
    """Put a standard image on an axial grid around the head. A slab keeps its own slices."""
    if (thin := slab_axis(mr)) is not None:
        spacing_mm = np.where(np.arange(3) == thin, mr.GetSpacing(), voxel_mm)
        target = grid.grid_around(
            grid.corners_mm(mr), mr.GetOrigin(), spacing_mm, mr.GetDirection()
        )
        return grid.resample(mr, target)
    points, corners = head_points_mm(mr, SIGNAL_THRESHOLD), grid.corners_mm(mr)
    box = np.stack([points.min(axis=0) - CROP_MARGIN_MM, points.max(axis=0) + CROP_MARGIN_MM])
    reach_mm = max(mr.GetSpacing()) // 2  # Thick slices reach well past their centres.
    box = box.clip(corners.min(axis=0) - reach_mm, corners.max(axis=0) + reach_mm)
    mr = grid.bin_voxels(mr, up_to_mm=min(voxel_mm))
    return grid.resample(mr, grid.grid_around(box, mr.GetOrigin(), voxel_mm))


def blank_voxels(mr: sitk.Image, fine: sitk.Image) -> NDArray[np.bool_]:
    """Mark where a whole head has no data, so that the network's guess can be dropped there.

    Those are the slices that are all zero, and wide regions of zeros such as padding or a removed
    face. `fine` is the standard image `mr` on the network's grid, and the result lies on that.
    """
    has_signal = sitk.GetArrayViewFromImage(fine) != 0
    # The search runs at half the resolution, where it takes an eighth of the time.
    near_signal = dilate(has_signal)
    half = np.array([round(BLANK_WIDTH_MM / (2 * mm)) // 2 for mm in fine.GetSpacing()[::-1]])
    wide = dilate(erode(~near_signal[::2, ::2, ::2], half), half + 1)
    blank = wide.repeat(2, 2).repeat(2, 1).repeat(2, 0)[*map(slice, has_signal.shape)]

    scanned = sitk.GetArrayViewFromImage(mr) != 0
    for others in (1, 2), (0, 2), (0, 1):
        is_used = scanned.any(axis=others, keepdims=True)
        first, last = np.flatnonzero(is_used)[[0, -1]]
        if not is_used.ravel()[first:last].all():
            unused = np.broadcast_to(~is_used, scanned.shape).astype(np.uint8)
            on_fine = grid.resample_mask(grid.image_like(unused, mr), fine)
            blank |= sitk.GetArrayViewFromImage(on_fine) > 0
    return np.asarray(blank & ~near_signal)
