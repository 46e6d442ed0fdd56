"""Rays from the middle of the cranium, along which the layers of a head can be read."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.dicom_io.processes import in_threads
from sctnode.imaging import grid
from sctnode.imaging.head import head_points_mm


def even_directions(count: int) -> NDArray[np.float64]:
    """Unit vectors that the golden angle spreads evenly over the sphere."""
    z = np.linspace(-1, 1, count)
    turn = np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.column_stack([*np.sqrt(1 - z**2) * [np.cos(turn), np.sin(turn)], z])


CRANIUM_HEIGHT_MM = 130
RADII_MM = np.arange(1.0, 140.0)
DIRECTIONS = even_directions(2000)
OFFSETS_MM = DIRECTIONS[:, None] * RADII_MM[:, None]  # The axes are [ray, radius, (x, y, z)].
THROUGH_VAULT = DIRECTIONS[:, 2] > 0
_POINTS_AT_ONCE = 50_000


def cranium_centre_mm(image: sitk.Image, tissue_above: float) -> NDArray[np.float64]:
    """The centre in a CT or a normalised MR. A `HeadView` has found that of its MR already."""
    return mean_above_face_mm(head_points_mm(image, tissue_above))


def mean_above_face_mm(head_mm: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mean of those points of a head that lie above the face and neck."""
    return np.asarray(head_mm[head_mm[:, 2] > head_mm[:, 2].max() - CRANIUM_HEIGHT_MM].mean(axis=0))


def cast_rays(image: sitk.Image, centre_mm: NDArray[np.float64], air: float) -> NDArray[np.float32]:
    """The image's values as [ray, radius]."""
    return sample(image, centre_mm + OFFSETS_MM, air)


def cast_vault_rays(
    image: sitk.Image, centre_mm: NDArray[np.float64], air: float, order: int = 1
) -> NDArray[np.float32]:
    """The same for the rays through the vault alone, interpolated to this order."""
    return sample(image, centre_mm + OFFSETS_MM[THROUGH_VAULT], air, order)


def sample(
    image: sitk.Image, points_mm: NDArray[np.float64], outside: float, order: int = 1
) -> NDArray[np.float32]:
    """The image's values at [..., (x, y, z)] points, interpolated to this order."""
    voxels = sitk.GetArrayViewFromImage(image)

    def values_at(some_mm: NDArray[np.float64]) -> NDArray[np.float32]:
        indices_zyx = grid.indices_xyz(image, some_mm).T[::-1]
        return np.asarray(
            ndimage.map_coordinates(voxels, indices_zyx, np.float32, order=order, cval=outside)
        )

    all_mm = points_mm.reshape(-1, 3)
    parts = np.array_split(all_mm, len(all_mm) // _POINTS_AT_ONCE + 1)
    return np.concatenate(in_threads(values_at, parts)).reshape(points_mm.shape[:-1])


def brightest_from_outside(rays: NDArray[np.float32]) -> NDArray[np.float32]:
    """For each point, the highest value between it and the ray's far end."""
    return np.maximum.accumulate(rays[:, ::-1], axis=1)[:, ::-1]
