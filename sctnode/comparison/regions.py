"""The errors of a synthetic CT by region of the head, and the worst place in each region."""

from enum import IntEnum
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.comparison.image_comparison import (
    AIR,
    BIN_EDGES_HU,
    BONE,
    SOFT_TISSUE,
    Tally,
    errors_in_hu,
    tally_errors,
)
from sctnode.comparison.pair import Pair
from sctnode.imaging import grid
from sctnode.imaging.intensity import SKIN_HU
from sctnode.imaging.masks import dilate
from sctnode.imaging.slabs import for_slabs, map_voxels
from sctnode.physics.calibration import Curve
from sctnode.physics.tracing import spr_lookup

# The regions are parted by planes at these distances from the centre of the cranium.
VAULT_ENDS_BELOW_MM = 15  # This is about the level of the orbital roofs.
SKULL_BASE_ENDS_BELOW_MM = 75  # This is about the level of the foramen magnum.
ORBITS_BEGIN_IN_FRONT_MM = 40
JAWS_BEGIN_IN_FRONT_MM = 15

SEARCH_VOXEL_MM = 2.0
SEARCH_BLUR_MM = 4.0  # It hides the thin rims that the registration leaves, as scattering does.
NOTICEABLE_SPR = 0.01
APART_FROM_SKIN_MM = 4


class Region(IntEnum):
    VAULT = 0
    SKULL_BASE = 1
    FACE = 2
    NECK = 3

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


OUTSIDE = "outside the patient"
IN_SLICE = "slice"  # A single slice does not show at which level of the head it lies.


def region_map(image: sitk.Image, centre_mm: NDArray[np.float64]) -> NDArray[np.uint8]:
    """Return the region of each voxel, for a head that lies straight with its cranium there."""
    origin_mm = grid.points_mm(image, (0, 0, 0))
    steps_mm = grid.points_mm(image, np.eye(3)) - origin_mm
    z, y, x = np.indices(image.GetSize()[::-1], np.float32, sparse=True)

    def before_centre_mm(axis: int) -> NDArray[np.float32]:
        terms = [-float(mm) * index for mm, index in zip(steps_mm[:, axis], (x, y, z), strict=True)]
        return np.asarray(float(centre_mm[axis] - origin_mm[axis]) + terms[0] + terms[1] + terms[2])

    in_front_mm, below_mm = before_centre_mm(1), before_centre_mm(2)
    is_low = below_mm > SKULL_BASE_ENDS_BELOW_MM
    regions = np.full(below_mm.shape, Region.SKULL_BASE, np.uint8)
    regions[is_low] = Region.NECK
    regions[in_front_mm > ORBITS_BEGIN_IN_FRONT_MM] = Region.FACE
    regions[is_low & (in_front_mm > JAWS_BEGIN_IN_FRONT_MM)] = Region.FACE
    regions[below_mm <= VAULT_ENDS_BELOW_MM] = Region.VAULT
    return regions


def tally_regions(pair: Pair, compared: sitk.Image) -> list[Tally]:
    """Tally the errors of the compared voxels in each region."""
    coarse = grid.binned_grid(pair.ct, SEARCH_VOXEL_MM)  # It saves memory on a fine CT.
    labels = grid.image_like(region_map(coarse, pair.centre_mm) + 1, coarse)
    labels = map_voxels(np.multiply, grid.resample_mask(labels, pair.ct), compared)
    return tally_errors(pair, labels, len(Region))


def errors_by_region(pair: Pair, tallies: list[Tally]) -> list[dict[str, Any]]:
    """The image figures of each region that has compared voxels. A slab has no regions."""
    rows, is_air = [], BIN_EDGES_HU < SKIN_HU
    for region, tally in zip(Region, tallies, strict=True):
        volumes_cc = tally.voxels * _voxel_cc(pair.ct)
        if pair.slab_axis is None and volumes_cc.any():
            rows.append(
                {"name": region.label, "volume_cc": volumes_cc.sum()}
                | errors_in_hu(tally)
                | {
                    "tissue_as_air_cc": volumes_cc[~is_air, AIR].sum(),
                    "air_as_tissue_cc": volumes_cc[is_air][:, [SOFT_TISSUE, BONE]].sum(),
                }
            )
    return rows


def worst_errors(pair: Pair, curve: Curve) -> list[dict[str, Any]]:
    """Find the place in each region where the stopping power is most wrong, the worst first.

    Whatever the synthetic CT has outside the patient counts as a region of its own.
    """
    coarse = _known_difference(pair, curve)
    sigmas = SEARCH_BLUR_MM / np.array(coarse.GetSpacing()[::-1])
    spr = ndimage.gaussian_filter(sitk.GetArrayViewFromImage(coarse), sigmas, mode="nearest")
    size = np.abs(spr)
    # The flank of one error may reach into the next region, so only peaks count.
    size[size < ndimage.maximum_filter(size, 3)] = 0

    outside = ~_near_patient(pair, coarse)
    if pair.slab_axis is None:
        regions = region_map(coarse, pair.centre_mm)
        masks = {region.label: ~outside & (regions == region) for region in Region}
    else:
        masks = {IN_SLICE: ~outside}
    places = []
    for name, mask in (masks | {OUTSIDE: outside}).items():
        index = np.unravel_index(np.argmax(size * mask), size.shape)
        if mask[index] and size[index] >= NOTICEABLE_SPR:
            location_mm = grid.points_mm(coarse, index[::-1])
            places.append({"region": name, "location_mm": location_mm, "spr_error": spr[index]})
    return sorted(places, key=lambda place: -abs(place["spr_error"]))


def matter_outside_patient_cc(pair: Pair) -> float:
    """The volume of the tissue that the synthetic CT has well outside the real patient."""
    coarse = grid.binned_grid(pair.ct, SEARCH_VOXEL_MM)
    near = grid.image_like(_near_patient(pair, coarse).view(np.uint8), coarse)

    def count(real: NDArray[Any], synthetic: NDArray[Any], is_near: NDArray[Any]) -> int:
        return int(np.count_nonzero((synthetic > SKIN_HU) & (real <= SKIN_HU) & (is_near == 0)))

    counts = for_slabs(count, pair.ct, pair.sct, grid.resample_mask(near, pair.ct))
    return sum(counts) * _voxel_cc(pair.ct)


def _known_difference(pair: Pair, curve: Curve) -> sitk.Image:
    """Synthetic minus real stopping power in large voxels, and 0 in what was not compared."""
    spr, images = spr_lookup(curve), (pair.ct, pair.sct, pair.patient, pair.scanned)
    real, synthetic, patient, scanned = map(sitk.GetArrayViewFromImage, images)

    def difference(slab: slice) -> NDArray[np.float32]:
        is_known = (patient[slab] == 0) | (scanned[slab] > 0)
        return np.asarray((spr(synthetic[slab]) - spr(real[slab])) * is_known)

    return grid.bin_slabs(difference, pair.ct, SEARCH_VOXEL_MM)


def _near_patient(pair: Pair, coarse: sitk.Image) -> NDArray[np.bool_]:
    patient = sitk.GetArrayFromImage(grid.resample_mask(pair.patient, coarse)) > 0
    return dilate(patient, [int(APART_FROM_SKIN_MM / mm) for mm in coarse.GetSpacing()[::-1]])


def _voxel_cc(image: sitk.Image) -> float:
    return float(np.prod(image.GetSpacing()) / 1000)
