"""Whether the scan holds the whole head."""

from collections.abc import Iterator

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.conversion import grid
from sctnode.conversion.findings import Check, Finding, Verdict
from sctnode.conversion.head import head_points_mm
from sctnode.conversion.intensity import SIGNAL_THRESHOLD, TISSUE_THRESHOLD
from sctnode.conversion.rays import OFFSETS_MM, THROUGH_VAULT, brightest_from_outside, cast_rays

FORAMEN_MAGNUM_MM = 150  # below the top of an adult's scalp
# How far below the top of the head the scalp reaches on each side. Under that come the
# ears, nose and shoulders, which may be cut.
SCALP_DEPTH_MM = {"right": 115, "left": 115, "front": 115, "back": 140, "top": np.inf}
# A plane that takes 0.6 mm off a head of 80 mm radius cuts a disc of 10 mm radius.
CUT_RADIUS_MM = 10
# Blank slices at the edge may be padding or air that the scanner zeroed. In air the head
# ends in a small cap, so only a cut of several millimetres is certain.
CUT_RADIUS_BESIDE_BLANK_MM = 25
FLAT_WITHIN_MM = 1.0
_SIDES = (("bottom", "top"), ("front", "back"), ("right", "left"))  # by numpy axis


def check_coverage(mr: sitk.Image) -> Iterator[Finding]:
    """`mr` is a standard image."""
    voxels = sitk.GetArrayViewFromImage(mr)
    vertex_mm = head_points_mm(mr, TISSUE_THRESHOLD)[:, 2].max()
    cut: list[str] = []
    clipped: list[str] = []
    reach_mm = np.inf
    for axis, sides in enumerate(_SIDES):
        filled = np.flatnonzero(voxels.any(axis=tuple({0, 1, 2} - {axis})))
        for side, index in zip(sides, filled[[0, -1]], strict=True):
            at_edge = index in (0, voxels.shape[axis] - 1)
            radius_mm = CUT_RADIUS_MM if at_edge else CUT_RADIUS_BESIDE_BLANK_MM
            depths_mm = vertex_mm - _cut_points_mm(mr, axis, index, radius_mm)[:, 2]
            if depths_mm.size and side == "bottom":
                reach_mm = float(np.median(depths_mm))
            elif depths_mm.size:
                (cut if depths_mm.min() < SCALP_DEPTH_MM[side] else clipped).append(side)
    if cut:
        yield Finding(
            Check.COVERAGE,
            f"The scan cuts off the head at the {' and '.join(cut)}. "
            "Scan again with air around the whole scalp.",
        )
    if _is_cut_by_padding(mr):
        yield Finding(
            Check.COVERAGE,
            "Part of the scalp is cut flat by blank voxels, as in a scan that was "
            "reformatted. Send the original, or scan again with air around the whole scalp.",
        )
    if reach_mm < FORAMEN_MAGNUM_MM:
        yield Finding(
            Check.COVERAGE,
            f"The scan ends {max(reach_mm, 0):.0f} mm below its top of the head; the foramen "
            f"magnum needs {FORAMEN_MAGNUM_MM} mm. Scan again down to the neck.",
        )
    if clipped:
        message = f"Ears, face or neck are clipped at the {' and '.join(clipped)}."
        yield Finding(Check.COVERAGE, message, Verdict.CONVERT)


def _cut_points_mm(mr: sitk.Image, axis: int, index: int, radius_mm: float) -> NDArray[np.float64]:
    """The points of a slice around which a whole disc of this radius lies in the head."""
    pixel_mm = np.delete(mr.GetSpacing()[::-1], axis)
    pixels = ndimage.gaussian_filter(sitk.GetArrayViewFromImage(mr).take(index, axis), 1 / pixel_mm)
    tissue = np.pad(ndimage.binary_fill_holes(pixels > SIGNAL_THRESHOLD), 1)  # bone is dark
    inside = ndimage.distance_transform_edt(tissue, pixel_mm)[1:-1, 1:-1] >= radius_mm
    return grid.points_mm(mr, np.insert(np.argwhere(inside), axis, index, axis=1)[:, ::-1])


def _is_cut_by_padding(mr: sitk.Image) -> bool:
    """Whether tissue steps straight to zero along a plane. Air that was masked away is curved."""
    rays = cast_rays(mr, TISSUE_THRESHOLD, air=-1, order=0)[THROUGH_VAULT]
    blank_from_here = brightest_from_outside(rays) == 0
    step = (rays[:, :-1] > TISSUE_THRESHOLD) & blank_from_here[:, 1:]
    points = OFFSETS_MM[THROUGH_VAULT, :-1][step]
    if len(points) < len(rays) / 100:
        return False
    return bool(np.linalg.eigvalsh(np.cov(points.T))[0] < FLAT_WITHIN_MM**2)
