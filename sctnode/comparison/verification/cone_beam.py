"""A cone-beam CT, whose numbers are not HU: they have an offset, a scale and a slow shading."""

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.config.errors import SctError
from sctnode.imaging import grid, rays
from sctnode.imaging.intensity import AIR_HU, BONE_ABOVE_HU

SOFT_TISSUE_HU = 30
SOFT_WITHIN_HU = 130
# Air and soft tissue each get one value. Between them the share of each sets the value, so that
# an edge stays where it is.
CLASS_EDGES_HU = (-850, -120, 150, BONE_ABOVE_HU, 10_000)
CLASS_VALUES_HU = (AIR_HU, SOFT_TISSUE_HU, SOFT_TISSUE_HU, BONE_ABOVE_HU, 10_000)
SHADING_VOXEL_MM, SHADING_BLUR_MM = 3, 10
MOST_SAMPLES = 200_000
BRAIN_RADIUS_MM = 45
BRAIN_HU, BRAIN_SPREAD_HU = (-30, 90), 20


def air_and_tissue_levels(values: NDArray[np.float32]) -> tuple[float, float]:
    """The usual numbers of air and of soft tissue among these voxels, on any scale."""
    values = values[:: len(values) // MOST_SAMPLES + 1]
    air, bone = np.percentile(values, [0.1, 99])
    tissue = (air + bone) / 2
    for _ in range(5):
        is_tissue = values > (air + tissue) / 2
        if not is_tissue.any():
            raise SctError("the CT is blank; expected a head")
        air, tissue = np.median(values[~is_tissue]), np.median(values[is_tissue])
    return float(air), float(tissue)


def brain_values(ct: sitk.Image, centre_mm: NDArray[np.float64]) -> NDArray[np.float32]:
    """Sample the brain above this point, without its noise."""
    coarse = grid.bin_voxels(ct, 2 * SHADING_VOXEL_MM)
    hu = rays.cast_vault_rays(coarse, centre_mm, AIR_HU)[:, :BRAIN_RADIUS_MM]
    middle = np.percentile(hu, 50, method="nearest")
    return np.asarray(hu[np.abs(hu - middle) < 2 * SOFT_WITHIN_HU])  # Bone and air are no brain.


def is_in_hu(ct: sitk.Image, centre_mm: NDArray[np.float64]) -> bool:
    """Whether the brain above this point has the even CT numbers that a calibrated CT gives it."""
    hu = brain_values(ct, centre_mm)
    middle = np.median(hu)
    is_beyond_scan = middle < CLASS_EDGES_HU[0]
    is_even = (
        BRAIN_HU[0] < middle < BRAIN_HU[1] and np.median(np.abs(hu - middle)) < BRAIN_SPREAD_HU
    )
    return bool(is_beyond_scan or is_even)


def without_shading(cone_beam: sitk.Image, sct: sitk.Image) -> sitk.Image:
    """Scale each part of a cone-beam CT so that its soft tissue is at the level of soft tissue.

    The synthetic CT, on the same grid, only says where to look. Its numbers are not used.
    """
    coarse = grid.bin_voxels(cone_beam, SHADING_VOXEL_MM)
    above_air = sitk.GetArrayViewFromImage(coarse) - AIR_HU
    is_soft = grid.bin_voxels(_is_soft(sct), SHADING_VOXEL_MM)
    expected = sitk.GetArrayViewFromImage(is_soft) > 0.9
    sigmas = SHADING_BLUR_MM / np.array(coarse.GetSpacing()[::-1])
    soft_above_air = SOFT_TISSUE_HU - AIR_HU
    level = np.full(above_air.shape, soft_above_air, np.float32)
    for within_hu in 3 * SOFT_WITHIN_HU, 1.5 * SOFT_WITHIN_HU, SOFT_WITHIN_HU:
        weights = (expected & (np.abs(above_air - level) < within_hu)).astype(np.float32)
        total, weight = (ndimage.gaussian_filter(x, sigmas) for x in (weights * above_air, weights))
        # Far from all soft tissue, the level stays as it was.
        level = (total + 1e-4 * level) / (weight + 1e-4)
    scale = grid.resample(grid.image_like(soft_above_air / level, coarse), cone_beam)
    corrected: sitk.Image = (cone_beam - AIR_HU) * scale + AIR_HU
    return corrected


def _is_soft(ct: sitk.Image) -> sitk.Image:
    is_soft = np.abs(sitk.GetArrayViewFromImage(ct) - SOFT_TISSUE_HU) < SOFT_WITHIN_HU
    return grid.image_like(is_soft.astype(np.float32), ct)


def as_tissue_classes(ct: sitk.Image) -> sitk.Image:
    """Keep what a cone-beam CT can show: where there is air, soft tissue, and how much bone."""
    table = np.interp(np.arange(AIR_HU, CLASS_EDGES_HU[-1] + 1), CLASS_EDGES_HU, CLASS_VALUES_HU)
    index = (sitk.GetArrayViewFromImage(ct) - AIR_HU).clip(0, len(table) - 1).astype(np.uint16)
    return grid.image_like(table.astype(np.float32)[index], ct)
