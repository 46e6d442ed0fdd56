"""The patient in a CT, apart from the couch, the headrest and the immobilisation mask."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from sctnode.config.errors import SctError
from sctnode.imaging import grid
from sctnode.imaging.intensity import SKIN_HU
from sctnode.imaging.masks import dilate, erode, largest_parts

OUTLINE_VOXEL_MM = 1.5  # Finer voxels are averaged up to this size.
THINNEST_MM = 5  # An immobilisation mask and the shell of a couch are thinner than this.
SMALLEST_PART = 0.25  # This is a share of the largest part.


def patient_mask(ct: sitk.Image) -> sitk.Image:
    """The body of a CT image as 1, with a voxel or two beyond it for the blur of the skin."""
    coarse = grid.bin_voxels(ct, OUTLINE_VOXEL_MM)
    body = sitk.GetArrayViewFromImage(coarse) > SKIN_HU
    if body.any():
        box = grid.box_around(body, 3)  # The air around it would take as long as the patient.
        body[box] = envelope(body[box], coarse.GetSpacing()[::-1])
    if not body.any():
        raise SctError("the CT shows no tissue; expected a head in HU")
    return grid.resample_mask(grid.image_like(body.view(np.uint8), coarse), ct)


def envelope(tissue: NDArray[np.bool_], spacing_mm: ArrayLike) -> NDArray[np.bool_]:
    """Shrink the tissue until devices vanish, and grow its large parts back a voxel further."""
    half = (THINNEST_MM // np.broadcast_to(spacing_mm, tissue.ndim)).astype(int) // 2
    thick = erode(tissue, half)
    # In a single slice, parts of the patient such as the tongue can lie apart from the rest.
    if tissue.squeeze().ndim == 3:
        thick = largest_parts(thick, SMALLEST_PART)
    return fill_cavities(dilate(thick, half + 1))


def fill_cavities(body: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Fill the holes of each axial slice. In 3D, the sinuses would be open through the nose."""
    volume = np.atleast_3d(body)
    axis = volume.shape.index(1) if 1 in volume.shape else 0
    slices = np.pad(np.moveaxis(volume, axis, 0), [(0, 0), (1, 1), (1, 1)])
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
    air, _ = ndimage.label(~slices, in_plane)
    filled = np.asarray(air != air[:, :1, :1])[:, 1:-1, 1:-1]
    return np.moveaxis(filled, 0, axis).reshape(body.shape)
