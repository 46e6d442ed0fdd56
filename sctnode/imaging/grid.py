"""Voxel grids in patient coordinates: the network's, and the planning system's."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray

from sctnode.config.errors import SctError
from sctnode.imaging.intensity import AIR_HU
from sctnode.imaging.slabs import from_slabs

PATIENT_AXES = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


def image_like(voxels: NDArray[Any], reference: sitk.Image) -> sitk.Image:
    image = sitk.GetImageFromArray(voxels)
    image.CopyInformation(reference)
    return image


def in_patient_order(image: sitk.Image) -> sitk.Image:
    """Reorder the axes to those nearest to LPS. The voxels are copied only if that is needed."""
    voxels, place = voxels_in_patient_order(image)
    return image if place is image else image_like(voxels, place)


def voxels_in_patient_order(image: sitk.Image) -> tuple[NDArray[Any], sitk.Image]:
    """Return the voxels with their axes nearest to LPS, and an image that has their geometry."""
    orient, voxels = sitk.DICOMOrientImageFilter(), sitk.GetArrayViewFromImage(image)
    if orient.GetOrientationFromDirectionCosines(image.GetDirection()) == "LPS":
        return voxels, image
    # The filter finds the order from one voxel, because numpy moves the others much faster.
    one_voxel = orient.Execute(image[:1, :1, :1])
    order, flipped = np.array(orient.GetPermuteOrder()), np.array(orient.GetFlipAxes())
    voxels = np.flip(voxels.transpose(2 - order[::-1]), tuple(2 - np.flatnonzero(flipped)))
    ordered = np.empty(voxels.shape, voxels.dtype)
    for target, source in zip(ordered, voxels, strict=True):
        target[:] = source.copy(order="K")  # The copy fits the cache, where turning it is cheap.
    place = sitk.Image(ordered.shape[::-1], sitk.sitkUInt8)
    place.SetSpacing(one_voxel.GetSpacing())
    place.SetDirection(one_voxel.GetDirection())
    first_index = np.where(flipped, 1 - np.array(place.GetSize()), 0)
    place.SetOrigin((image.GetOrigin() + first_index @ _steps_mm(place)).tolist())
    return ordered, place


def extent_mm(image: sitk.Image) -> NDArray[np.float64]:
    return np.asarray(np.multiply(image.GetSize(), image.GetSpacing()))


def _steps_mm(image: sitk.Image) -> NDArray[np.float64]:
    """Return the move in patient coordinates for one step of each index, as matrix rows."""
    return np.asarray((np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()).T)


def points_mm(image: sitk.Image, indices: ArrayLike) -> NDArray[np.float64]:
    """Return the patient coordinates of [..., (x, y, z)] voxel indices."""
    return np.asarray(np.asarray(indices) @ _steps_mm(image) + image.GetOrigin())


def indices_xyz(image: sitk.Image, points: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray((points - image.GetOrigin()) @ np.linalg.inv(_steps_mm(image)))


def corners_mm(image: sitk.Image) -> NDArray[np.float64]:
    """Return the centres of the eight corner voxels."""
    return points_mm(image, list(itertools.product(*((0, n - 1) for n in image.GetSize()))))


def grid_around(
    points: NDArray[np.float64],
    anchor_mm: tuple[float, ...],
    spacing_mm: ArrayLike,
    direction: tuple[float, ...] = PATIENT_AXES,
) -> sitk.Image:
    """Return the smallest empty image that spans the points and has a voxel centre at the anchor.

    Anchoring at a voxel of the source spares an aligned image the blur of interpolation.
    """
    lattice = sitk.Image(1, 1, 1, sitk.sitkUInt8)
    lattice.SetOrigin(anchor_mm)
    lattice.SetSpacing(np.broadcast_to(spacing_mm, 3).tolist())
    lattice.SetDirection(direction)
    indices = indices_xyz(lattice, points).round(3)
    first, last = np.floor(indices.min(axis=0)), np.ceil(indices.max(axis=0))
    grid = sitk.Image((last - first + 1).astype(int).tolist(), sitk.sitkUInt8)
    grid.SetSpacing(lattice.GetSpacing())
    grid.SetDirection(direction)
    grid.SetOrigin(points_mm(lattice, first).tolist())
    return grid


def resample(image: sitk.Image, grid: sitk.Image, outside: float | None = None) -> sitk.Image:
    """Interpolate linearly. Beyond the image lies `outside`, or else its nearest voxel."""
    return sitk.Resample(
        image,
        grid,
        interpolator=sitk.sitkLinear,
        defaultPixelValue=outside or 0.0,
        useNearestNeighborExtrapolator=outside is None,
    )


def resample_mean(image: sitk.Image, grid: sitk.Image, outside: float) -> sitk.Image:
    """Resample so that each voxel of a coarser grid is the mean of what it covers.

    That keeps the sum along a ray, and with it the water-equivalent depth. Interpolation would
    miss a thin bone or count it several times. Along a finer axis, this does interpolate.
    """
    grid_axes = np.reshape(grid.GetDirection(), (3, 3))
    source_mm = np.linalg.norm(_steps_mm(image) @ grid_axes, axis=0)
    grid_mm, grid_size = np.array(grid.GetSpacing()), np.array(grid.GetSize())
    is_coarser = grid_mm > 1.001 * source_mm
    if not is_coarser.any():
        return resample(image, grid, outside)

    # First turn the image onto the grid's axes. Along the coarser ones it keeps its own voxels.
    offset_mm = np.subtract(image.GetOrigin(), grid.GetOrigin()) @ grid_axes
    first_mm = offset_mm - source_mm * np.ceil((offset_mm + grid_mm / 2) / source_mm)
    counts = np.ceil(((grid_size - 0.5) * grid_mm - first_mm) / source_mm).astype(int) + 1
    fine = sitk.Image(np.where(is_coarser, counts, grid_size).tolist(), sitk.sitkUInt8)
    fine.SetDirection(grid.GetDirection())
    fine.SetSpacing(np.where(is_coarser, source_mm, grid_mm).tolist())
    fine.SetOrigin((grid.GetOrigin() + grid_axes @ np.where(is_coarser, first_mm, 0)).tolist())
    voxels = sitk.GetArrayFromImage(resample(image, fine, outside)) - np.float32(outside)

    for axis in np.flatnonzero(is_coarser):
        edges_mm = (np.arange(grid_size[axis] + 1) - 0.5) * grid_mm[axis]
        edges = (edges_mm - first_mm[axis]) / source_mm[axis] + 0.5
        overlaps = np.diff((edges[:, None] - np.arange(counts[axis])).clip(0, 1), axis=0)
        weights = (overlaps / overlaps.sum(axis=1, keepdims=True)).astype(np.float32)
        voxels = np.moveaxis(np.tensordot(weights, voxels, (1, 2 - axis)), 0, 2 - axis)
    return image_like(voxels + np.float32(outside), grid)


def _bin_factors(image: sitk.Image, up_to_mm: float) -> NDArray[np.intp]:
    return np.asarray(np.clip(up_to_mm // np.array(image.GetSpacing()), 1, image.GetSize()), int)


def binned_grid(image: sitk.Image, up_to_mm: float) -> sitk.Image:
    """Return an empty image whose voxels hold as many whole voxels of this one as fit the size."""
    factors = _bin_factors(image, up_to_mm)
    binned = sitk.Image(np.ceil(image.GetSize() / factors).astype(int).tolist(), sitk.sitkUInt8)
    binned.SetSpacing((factors * image.GetSpacing()).tolist())
    binned.SetDirection(image.GetDirection())
    binned.SetOrigin(points_mm(image, (factors - 1) / 2).tolist())
    return binned


def bin_voxels(image: sitk.Image, up_to_mm: float) -> sitk.Image:
    """Average whole voxels together, as far as they stay within `up_to_mm`."""
    if _bin_factors(image, up_to_mm).max() == 1:
        return image
    return bin_slabs(sitk.GetArrayViewFromImage(image).__getitem__, image, up_to_mm)


def bin_slabs(
    voxels_in: Callable[[slice], NDArray[Any]], grid: sitk.Image, up_to_mm: float
) -> sitk.Image:
    """Do as `bin_voxels` does, for an image on this grid that is computed one slab at a time."""
    factors = _bin_factors(grid, up_to_mm)[::-1]

    def means(slab: slice) -> NDArray[np.float32]:
        part = voxels_in(slice(slab.start * factors[0], slab.stop * factors[0]))
        for axis, factor in enumerate(factors):
            planes = part.swapaxes(0, axis)
            sums = planes[::factor].astype(np.float32)
            for offset in range(1, factor):
                further = planes[offset::factor]
                sums[: len(further)] += further
                sums[len(further) :] += planes[-1]  # The last bin is filled up with its last voxel.
            part = sums.swapaxes(0, axis)
        return np.asarray(part / np.float32(factors.prod()))

    return from_slabs(means, binned_grid(grid, up_to_mm))


def resample_mask(
    mask: sitk.Image,
    grid: sitk.Image,
    grid_to_mask: sitk.Transform | None = None,
    outside: float = 0,
) -> sitk.Image:
    """Give each voxel of the grid the value of the nearest voxel of the mask."""
    if grid_to_mask is None and mask.IsSameImageGeometryAs(grid):
        return sitk.Image(mask)
    if grid_to_mask is not None or mask.GetDirection() != grid.GetDirection():
        transform = grid_to_mask or sitk.Transform()
        return sitk.Resample(mask, grid, transform, sitk.sitkNearestNeighbor, outside)

    # Between parallel grids, numpy picks whole rows and slices, which is several times faster.
    voxels = sitk.GetArrayViewFromImage(mask)
    first = indices_xyz(mask, np.array(grid.GetOrigin())) + 0.500001  # A tie goes up, as in ITK.
    steps = np.divide(grid.GetSpacing(), mask.GetSpacing())
    x, y, z = (
        np.floor(first[axis] + steps[axis] * np.arange(count)).astype(int)
        for axis, count in enumerate(grid.GetSize())
    )

    def nearest(slab: slice) -> NDArray[Any]:
        part = voxels
        for axis, indices in enumerate((z[slab], y, x)):
            part = part.take(indices, axis, mode="clip")
            part.swapaxes(0, axis)[(indices < 0) | (indices >= voxels.shape[axis])] = outside
        return part

    return from_slabs(nearest, grid)


def field_of_view(
    image: sitk.Image, grid: sitk.Image, grid_to_image: sitk.Transform | None = None
) -> sitk.Image:
    """Return 1 at the voxels of `grid` that lie within `image`, and 0 elsewhere."""
    one_voxel = sitk.Image(1, 1, 1, sitk.sitkUInt8) + 1
    one_voxel.SetDirection(image.GetDirection())
    one_voxel.SetSpacing(extent_mm(image).tolist())
    one_voxel.SetOrigin(corners_mm(image).mean(axis=0).tolist())
    return resample_mask(one_voxel, grid, grid_to_image)


def box_around(mask: NDArray[Any], margins: ArrayLike) -> tuple[slice, ...]:
    """Return the part of a [z, y, x] array that holds the mask, with so many voxels around it."""
    first, last = np.transpose(spans(mask)[::-1])
    return tuple(map(slice, np.maximum(first - margins, 0), last + margins + 1))


def spans(mask: NDArray[Any]) -> list[NDArray[np.intp]]:
    """Return the first and last index of a [z, y, x] mask along x, y and z."""
    shadow = np.asarray(mask.any(axis=0))
    lines = shadow.any(axis=0), shadow.any(axis=1), mask.any(axis=(1, 2))
    return [np.flatnonzero(line)[[0, -1]] for line in lines]


def planning_ct(sct: sitk.Image, mr: sitk.Image, voxel_mm: float, margin_mm: float) -> sitk.Image:
    """Put the synthetic CT on an axial grid of cubic voxels, with a margin of air on every side.

    The slices are square, as a scanner's are, because some planning systems accept no others.
    """
    # Outside the MR's field of view, the network's guess must not pass for anatomy.
    sct = sitk.Mask(sct, field_of_view(mr, sct), AIR_HU)
    not_air = sitk.GetArrayViewFromImage(sct) > AIR_HU
    if not not_air.any():
        raise SctError("no tissue was found in the MR")
    box = points_mm(sct, list(itertools.product(*spans(not_air))))
    padded = np.stack([box.min(axis=0) - margin_mm, box.max(axis=0) + margin_mm])
    target = grid_around(padded, sct.GetOrigin(), voxel_mm)
    ct = resample_mean(sct, target, outside=AIR_HU)
    columns, rows, _ = ct.GetSize()
    missing = np.array([max(rows - columns, 0), max(columns - rows, 0), 0])
    before, after = missing // 2, missing - missing // 2
    square: sitk.Image = sitk.ConstantPad(ct, before.tolist(), after.tolist(), AIR_HU)
    return square
