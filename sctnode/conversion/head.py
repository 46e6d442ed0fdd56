"""Finding the head in an MR, without the network."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.config.errors import SctError
from sctnode.conversion import grid
from sctnode.conversion.intensity import normalise

POOL_MM = 4  # noise averages out over this distance
SIGNAL_THRESHOLD = 0.15  # low, so that skin in a coil's shadow and dim outer slices count


def standard_image(mr: sitk.Image) -> sitk.Image:
    """The MR with normalised intensity, no finer than needed, its axes nearest to LPS."""
    if mr.GetNumberOfComponentsPerPixel() != 1:
        raise SctError("the MR has several values a voxel; expected one")
    mr = grid.bin_voxels(mr, up_to_mm=1.1)
    oriented: sitk.Image = sitk.DICOMOrient(mr, "LPS")
    return grid.image_like(normalise(sitk.GetArrayViewFromImage(oriented)), oriented)


def head_points_mm(image: sitk.Image, above: float) -> NDArray[np.float64]:
    """Patient coordinates that fill the head, a few millimetres apart."""
    coarse = grid.bin_voxels(image, POOL_MM)
    head = largest_parts(sitk.GetArrayViewFromImage(coarse) > above)
    if not head.any():
        raise SctError("the image shows no tissue")
    return grid.points_mm(coarse, np.argwhere(head)[:, ::-1])


def largest_parts(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Drop the specks: connected parts under a hundredth of the largest."""
    parts, _ = ndimage.label(mask)
    sizes = np.bincount(parts[mask], minlength=1)
    return np.asarray((sizes > sizes.max() / 100)[parts])
