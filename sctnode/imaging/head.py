"""Finding the head in an MR, without the network."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from sctnode.config.errors import SctError
from sctnode.dicom_io.volumes import require_sane_size
from sctnode.imaging import grid
from sctnode.imaging.intensity import POOL_MM, normalise
from sctnode.imaging.masks import dilate, erode, largest_parts

SLAB_BELOW_MM = 40  # A thinner volume has too little context across its slices.


def standard_image(mr: sitk.Image) -> sitk.Image:
    """The MR with normalised intensity, no finer than needed, its axes nearest to LPS."""
    require_sane_size(mr.GetSize(), mr.GetSpacing(), mr.GetNumberOfComponentsPerPixel())
    mr = grid.bin_voxels(mr, up_to_mm=1.1)
    voxels, place = grid.voxels_in_patient_order(mr)
    return grid.image_like(normalise(voxels), place)


def head_points_mm(image: sitk.Image, above: float) -> NDArray[np.float64]:
    """Patient coordinates that fill the head, a few millimetres apart."""
    coarse = grid.bin_voxels(image, POOL_MM)
    head = largest_parts(sitk.GetArrayViewFromImage(coarse) > above)
    if not head.any():
        raise SctError("the image shows no tissue")
    return grid.points_mm(coarse, np.argwhere(head)[:, ::-1])


def slab_axis(mr: sitk.Image) -> int | None:
    """The index axis (x, y, z) along which the image is too thin to be a head, if any."""
    extent_mm = grid.extent_mm(mr)
    return int(extent_mm.argmin()) if extent_mm.min() < SLAB_BELOW_MM else None


def has_data(mr: sitk.Image, target: sitk.Image) -> NDArray[np.bool_]:
    """Where the MR has data on the target's grid, less the dim slices next to blank ones."""
    near_signal = dilate(sitk.GetArrayViewFromImage(mr) != 0, (0, 12, 12))
    scanned = grid.resample_mask(grid.image_like(near_signal.view(np.uint8), mr), target)
    return erode(sitk.GetArrayViewFromImage(scanned) > 0, (3, 0, 0))
