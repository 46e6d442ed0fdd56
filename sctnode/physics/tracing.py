"""Water-equivalent depth along straight rays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from sctnode.dicom_io.processes import in_threads
from sctnode.imaging import grid
from sctnode.imaging.slabs import map_voxels
from sctnode.physics.calibration import Curve

STEP_MM = 1.0
IN_TISSUE = 0.5  # A ray is in tissue where the stopping-power ratio exceeds this.
_RAYS_AT_ONCE = 200


class Rays(NamedTuple):
    """A point and a unit vector for each ray. Places along a ray are measured from its point."""

    points_mm: NDArray[np.float64]
    directions: NDArray[np.float64]

    def part(self, some: slice) -> "Rays":
        return Rays(self.points_mm[some], self.directions[some])


class Medium(NamedTuple):
    """An image of stopping-power ratios, or a CT and the function that gives them for its HU.

    Only the voxels along the rays are converted, which spares a second image of a large CT.
    """

    image: sitk.Image
    to_spr: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray

    @classmethod
    def of_ct(cls, ct: sitk.Image, curve: Curve) -> "Medium":
        return cls(ct, spr_lookup(curve))


@dataclass(frozen=True)
class Trace:
    """One value for each ray, which is NaN if it enters unscanned tissue or misses the patient.

    Parameters
    ----------
    skin_mm
        The place where the ray enters tissue.
    depth_mm
        The water-equivalent depth of the ray's own point.
    end_mm
        The place where its range is used up. Water is assumed behind the patient.
    residual_mm
        The range with which it leaves the patient, or 0 if it stops inside.
    """

    skin_mm: NDArray[np.float64]
    depth_mm: NDArray[np.float64]
    end_mm: NDArray[np.float64]
    residual_mm: NDArray[np.float64]

    @property
    def stops(self) -> NDArray[np.bool_]:
        return np.asarray(self.residual_mm == 0)


def stopping_power(ct: sitk.Image, curve: Curve) -> sitk.Image:
    """Convert HU to stopping-power ratios. Air gives 0, so a ray may start anywhere outside."""
    return map_voxels(spr_lookup(curve), ct)


def spr_lookup(curve: Curve) -> Callable[[NDArray[Any]], NDArray[np.float32]]:
    """Return the function by which `stopping_power` converts an array of HU."""
    lowest, highest = -1000, int(curve.hu[-1]) + 1
    table = np.interp(np.arange(lowest, highest + 1), curve.hu, curve.spr).astype(np.float32)
    table[0] = 0

    def look_up(hu: NDArray[Any]) -> NDArray[np.float32]:
        rows = (hu.clip(lowest, highest) + np.float32(0.5 - lowest)).astype(np.int32)
        return np.asarray(table.take(rows))

    return look_up


def trace(
    medium: Medium,
    rays: Rays,
    ranges_mm: NDArray[np.float64] | None = None,
    scanned: sitk.Image | None = None,
) -> Trace:
    """Follow protons along straight rays.

    Parameters
    ----------
    medium
        What they pass through.
    rays
        The paths, which run through the whole image.
    ranges_mm
        Each ray's range in water. By default each ray ends at its own point.
    scanned
        A mask of where the image has data. By default that is all of it.
    """

    def trace_bundle(some: slice) -> NDArray[np.float64]:
        own_mm = None if ranges_mm is None else ranges_mm[some]
        return _trace(medium, rays.part(some), own_mm, scanned)

    return Trace(*np.concatenate(in_threads(trace_bundle, _bundles(rays)), axis=1))


def along(medium: Medium, rays: Rays) -> NDArray[np.float64]:
    """Return the water-equivalent depth of each ray's point."""

    def depths_mm(some: slice) -> NDArray[np.float64]:
        places_mm, values, _ = _profiles(medium, rays.part(some), None)
        return np.asarray(values[:, places_mm < 0].sum(axis=1) * STEP_MM)

    return np.concatenate(in_threads(depths_mm, _bundles(rays)))


def _bundles(rays: Rays) -> list[slice]:
    firsts = range(0, len(rays.points_mm), _RAYS_AT_ONCE)
    return [slice(first, first + _RAYS_AT_ONCE) for first in firsts]


def _trace(
    medium: Medium, rays: Rays, ranges_mm: NDArray[np.float64] | None, scanned: sitk.Image | None
) -> NDArray[np.float64]:
    places_mm, values, known = _profiles(medium, rays, scanned)
    ray, in_tissue = np.arange(len(values)), values > IN_TISSUE
    skin, far_skin = (
        in_tissue.argmax(axis=1),
        len(places_mm) - 1 - in_tissue[:, ::-1].argmax(axis=1),
    )
    depths_mm = np.cumsum(values * STEP_MM, axis=1)  # Each is the depth at the far end of a step.
    depth_mm = depths_mm[:, np.count_nonzero(places_mm < 0) - 1]
    ranges_mm = depth_mm if ranges_mm is None else ranges_mm

    last = np.minimum((depths_mm < ranges_mm[:, None] - 1e-9).sum(axis=1), far_skin)
    residual_mm = ranges_mm - depths_mm[ray, last]
    stopping = np.where(residual_mm > 0, 1, np.maximum(values[ray, last], 1e-9))
    end_mm = places_mm[last] + STEP_MM / 2 + residual_mm / stopping
    results = (
        places_mm[skin] - STEP_MM / 2,
        depth_mm,
        end_mm,
        np.where(residual_mm > 1e-6, residual_mm, 0),
    )
    enters_from_air = in_tissue.any(axis=1) & known[ray, skin - 1]
    return np.where(enters_from_air & (ranges_mm > 0), results, np.nan)


def _profiles(
    medium: Medium, rays: Rays, scanned: sitk.Image | None
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]:
    """Return places along the rays, and as [ray, place] the values there and whether they exist."""
    image = medium.image
    corners = grid.corners_mm(image) - rays.points_mm[:, None]
    reach = np.einsum("rcx,rx->rc", corners, rays.directions) / STEP_MM
    places_mm = STEP_MM * (np.arange(int(reach.min(initial=0)) - 3, reach.max(initial=0) + 3) + 0.5)
    start = grid.indices_xyz(image, rays.points_mm)
    step = grid.indices_xyz(image, rays.points_mm + rays.directions) - start
    indices = (start.T[..., None] + step.T[..., None] * places_mm)[::-1]  # [z y x, ray, place]
    shape = np.reshape(image.GetSize()[::-1], (3, 1, 1))
    known = np.asarray((np.abs(indices - (shape - 1) / 2) < shape / 2).all(axis=0))
    if scanned is not None:
        nearest = np.floor(indices[:, known] + 0.5).astype(int)
        known[known] = sitk.GetArrayViewFromImage(scanned)[*nearest] > 0
    values = np.zeros(known.shape)
    values[known] = _interpolate(medium, indices[:, known])
    return places_mm, values, known


def _interpolate(medium: Medium, indices: NDArray[np.float64]) -> NDArray[np.float64]:
    """Interpolate the stopping power linearly between the eight voxels around each point."""
    voxels, below = sitk.GetArrayViewFromImage(medium.image), np.floor(indices)
    z, y, x = (
        (np.array([low, low + 1], int).clip(0, size - 1) * (stride // voxels.itemsize))
        for low, size, stride in zip(below, voxels.shape, voxels.strides, strict=True)
    )
    values = medium.to_spr(voxels.take(z[:, None, None] + y[:, None] + x))
    for share in indices - below:
        values = values[0] + share * (values[1] - values[0])
    return values
