"""Steps 6 and 7 of the method: looking HU up in the 66 tables, and smoothing."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.conversion.lookup.atlas import Region, Tissue
from sctnode.conversion.lookup.segmentation import Segmentation
from sctnode.dicom_io.processes import in_threads
from sctnode.imaging import grid

BIN_UNITS = 10
T1_BINS, T2_BINS = 400, 120  # The last bin of each takes all that is brighter.
NO_T2 = T2_BINS  # One more column serves voxels that have no T2.
SHAPE = len(Tissue), len(Region), T1_BINS, T2_BINS + 1
BLEND_MM = 7
SMOOTHINGS = 7
SLAB = 8  # So many slices fit the processor's cache.

# The kernel has 0.01 / d at distance d, and the remainder at its centre.
_DISTANCES = np.linalg.norm(list(itertools.product((-1, 0, 1), repeat=3)), axis=1).reshape(3, 3, 3)
KERNEL = np.divide(0.01, _DISTANCES, where=_DISTANCES > 0, out=np.zeros((3, 3, 3)))
KERNEL[1, 1, 1] = 1 - KERNEL.sum()


def bins(units: NDArray[np.float32]) -> NDArray[np.int32]:
    """Each voxel's place in a flattened table."""
    t1 = np.minimum(units[0] / BIN_UNITS, T1_BINS - 1).astype(np.int32)
    t2 = np.minimum(units[1] / BIN_UNITS, T2_BINS - 1) if len(units) > 1 else NO_T2
    return np.asarray(t1 * SHAPE[-1] + np.nan_to_num(t2, nan=NO_T2).astype(np.int32))


def look_up(tables: NDArray[Any], head: Segmentation) -> NDArray[np.float32]:
    """HU, with each region's table weighted by that region's share of the neighbourhood."""
    cells = bins(head.units) + head.tissues * np.int32(np.prod(SHAPE[2:]))

    def weighted_hu(number: int) -> tuple[tuple[slice, ...], NDArray[np.float32]]:
        box = grid.box_around(inside := head.regions == number, BLEND_MM)
        share = ndimage.uniform_filter(inside[box], BLEND_MM, np.float32)
        return box, share * tables[:, number].take(cells[box])

    hu = np.zeros(cells.shape, np.float32)
    for box, part in in_threads(weighted_hu, [r for r in Region if r.value in head.regions]):
        hu[box] += part
    return smooth(hu, keep=head.tissues == Tissue.BONE.value)


def smooth(hu: NDArray[np.float32], keep: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Smooth all but `keep`."""
    for _ in range(SMOOTHINGS):
        hu = _smoothed_once(hu, keep)
    return hu


def _smoothed_once(hu: NDArray[np.float32], keep: NDArray[np.bool_]) -> NDArray[np.float32]:
    """The kernel's symmetry spares over half of the additions that scipy would make."""
    centre, face, edge, corner = KERNEL[(1, 1, 1, 0), (1, 1, 0, 0), (1, 0, 0, 0)].tolist()
    padded, result = np.pad(hu, 1, "edge"), np.empty_like(hu)

    def smooth_slab(first: int) -> None:
        part, slab = padded[first : first + SLAB + 2], slice(first, first + SLAB)
        own, beside = part[:, 1:-1, 1:-1], part[..., :-2] + part[..., 2:]
        nearest = beside[:, 1:-1] + part[:, :-2, 1:-1] + part[:, 2:, 1:-1]
        diagonal = beside[:, :-2] + beside[:, 2:]
        to_own_slice = centre * own + face * nearest + edge * diagonal
        to_next_slice = face * own + edge * nearest + corner * diagonal
        mean = to_own_slice[1:-1] + to_next_slice[:-2] + to_next_slice[2:]
        result[slab] = np.where(keep[slab], hu[slab], mean)

    in_threads(smooth_slab, range(0, len(hu), SLAB))
    return result
