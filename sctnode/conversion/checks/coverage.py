"""Whether the scan holds the whole head."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.config.names import Check
from sctnode.conversion.findings import Finding, Limit, Verdict
from sctnode.imaging import grid
from sctnode.imaging.head_view import HeadView
from sctnode.imaging.intensity import POOL_MM, TISSUE_THRESHOLD
from sctnode.imaging.rays import OFFSETS_MM, THROUGH_VAULT, brightest_from_outside, cast_vault_rays

REACH = Limit(
    Check.COVERAGE,
    "The scan ends {} mm below the top of the head",
    "That is above an adult's foramen magnum. Scan again down to the neck.",
    "mm",
    least=150,
)
# How far below the top of the head the scalp reaches on each side. Under that come the
# ears, nose and shoulders, which may be cut.
SCALP_DEPTH_MM = {"right": 115, "left": 115, "front": 115, "back": 140, "top": np.inf}
# A plane that takes 0.6 mm off a head of 80 mm radius cuts a disc of 10 mm radius.
CUT_RADIUS_MM = 10
# Blank slices at the edge may be padding or air that the scanner zeroed. In air the head
# ends in a small cap, so only a cut of several millimetres is certain.
CUT_RADIUS_BESIDE_BLANK_MM = 25
FLAT_WITHIN_MM = 1.0
PADDING = Limit(
    Check.COVERAGE,
    "{}% of the vault is cut flat by blank voxels, as in a scan that was reformatted",
    "Send the original, or scan again with air around the whole scalp.",
    "%",
    most=1,
    decimals=1,
)
# The two ends of a wrapped scan correlate this well, and nearly as well as neighbours do.
WRAPPED_CORRELATION, WRAPPED_SHARE = 0.35, 0.8
WRAPPED_CAP_MM = 30
SIDES_BY_AXIS = (("bottom", "top"), ("front", "back"), ("right", "left"))


class _Cut(NamedTuple):
    """Where one side of the scan lies in tissue."""

    side: str
    points_mm: NDArray[np.float64]
    radius_mm: float
    limit_mm: float
    depths_mm: NDArray[np.float64]  # These are the depths of its thick parts below the vertex.

    @property
    def is_scalp(self) -> bool:
        return self.side != "bottom" and self.depths_mm.min() < SCALP_DEPTH_MM[self.side]


def check_coverage(head: HeadView) -> Iterator[Finding]:
    """Give a finding for each side on which the scan cuts the head, and for a short scan."""
    reach_mm = _reach_mm(head)
    for axis in range(3):
        cuts = list(_cuts(head, axis))
        if len(cuts) == 2 and _is_wrapped(head, axis):
            yield _wrap_around(head, cuts)
            continue
        for cut in cuts:
            if cut.side == "bottom":
                reach_mm = min(reach_mm, max(float(np.median(cut.depths_mm)), 0))
            else:
                yield _cut_finding(head, cut)
    padded_mm = _points_cut_by_padding(head)
    for finding in PADDING.judge(100 * len(padded_mm) / np.count_nonzero(THROUGH_VAULT)):
        yield finding.at(head.place_of(padded_mm))
    for finding in REACH.judge(reach_mm):
        above_end_mm = np.abs(head.vertex_mm - reach_mm - head.points_mm[:, 2])
        yield finding.at(head.place_of(head.points_mm[above_end_mm < above_end_mm.min() + POOL_MM]))


def _cut_finding(head: HeadView, cut: _Cut) -> Finding:
    if cut.is_scalp:
        observation = f"The scan cuts off the head at the {cut.side}."
        advice, effect = "Scan again with air around the whole scalp.", Verdict.HOLD
    else:
        observation = f"Ears, face or neck are clipped at the {cut.side}."
        advice, effect = "Plan no beam through them.", Verdict.CONVERT
    finding = Finding(
        Check.COVERAGE, observation, advice, cut.radius_mm, cut.limit_mm, "mm", effect
    )
    return finding.at(head.place_of(cut.points_mm))


def _wrap_around(head: HeadView, cuts: list[_Cut]) -> Finding:
    first, last = cuts
    observation = (
        f"There is wrap-around between the {first.side} and the {last.side}: what lies beyond the "
        "field of view on one side appears on the other."
    )
    if first.is_scalp or last.is_scalp:
        advice, effect = "Scan again with a larger field of view or oversampling.", Verdict.HOLD
    else:
        advice, effect = "Plan no beam through either side.", Verdict.CONVERT
    finding = Finding(
        Check.COVERAGE, observation, advice, first.radius_mm, first.limit_mm, "mm", effect
    )
    size_mm = head.place_of(first.points_mm).size_mm
    return finding.at(head.place_of(np.concatenate([first.points_mm, last.points_mm]), size_mm))


def _is_wrapped(head: HeadView, axis: int) -> bool:
    """Whether the head leaves the scan on one side and comes back in on the other."""
    if grid.extent_mm(head.mr)[2 - axis] < 3 * WRAPPED_CAP_MM:
        return False
    return _ends_in_a_cap(head, axis) or _ends_continue(head, axis)


def _ends_in_a_cap(head: HeadView, axis: int) -> bool:
    """Whether what both ends show fades inwards at one of them. A cut head only grows inwards."""
    first, last = _tissue(head, axis, 0), _tissue(head, axis, -1)
    shared = first & last
    if shared.sum() <= 0.7 * max(first.sum(), last.sum()):
        return False
    depths_mm = np.arange(5, WRAPPED_CAP_MM + 1, 5)
    steps = np.rint(depths_mm / head.mr.GetSpacing()[2 - axis]).astype(int)
    return any(_tissue(head, axis, index)[shared].mean() < 0.6 for index in (*steps, *(-1 - steps)))


def _ends_continue(head: HeadView, axis: int) -> bool:
    """Whether the last slice is as like the first as neighbours are, as after deep wrap-around."""
    # Only details are compared, as the outlines on the two sides of any head are alike.
    pixel_mm = np.delete(head.mr.GetSpacing()[::-1], axis)
    slices = (_smooth_slice(head, axis, index) for index in (0, 1, -2, -1))
    details = np.array([(s - ndimage.gaussian_filter(s, 4 / pixel_mm)).ravel() for s in slices])
    first, second, second_last, last = details / (np.linalg.norm(details, axis=1)[:, None] + 1e-9)
    between_neighbours = (first @ second + last @ second_last) / 2
    return bool(first @ last > max(WRAPPED_SHARE * between_neighbours, WRAPPED_CORRELATION))


def _smooth_slice(head: HeadView, axis: int, index: int) -> NDArray[np.float32]:
    pixel_mm = np.delete(head.mr.GetSpacing()[::-1], axis)
    pixels = sitk.GetArrayViewFromImage(head.mr).take(index, axis)
    return np.asarray(ndimage.gaussian_filter(pixels, 1 / pixel_mm))


def _tissue(head: HeadView, axis: int, index: int) -> NDArray[np.bool_]:
    """The tissue in a slice, with its holes filled because bone is dark."""
    return np.asarray(ndimage.binary_fill_holes(_smooth_slice(head, axis, index) > head.threshold))


def _cuts(head: HeadView, axis: int) -> Iterator[_Cut]:
    """The sides along this axis whose outermost slice with signal holds a large disc of tissue."""
    voxels = sitk.GetArrayViewFromImage(head.mr)
    pixel_mm = np.delete(head.mr.GetSpacing()[::-1], axis)
    filled = np.flatnonzero(voxels.any(axis=tuple({0, 1, 2} - {axis})))
    for side, index in zip(SIDES_BY_AXIS[axis], filled[[0, -1]], strict=True):
        at_edge = index in (0, voxels.shape[axis] - 1)
        limit_mm = CUT_RADIUS_MM if at_edge else CUT_RADIUS_BESIDE_BLANK_MM
        tissue = _tissue(head, axis, index)
        radii_mm = ndimage.distance_transform_edt(np.pad(tissue, 1), pixel_mm)[1:-1, 1:-1]
        if radii_mm.max() < limit_mm:
            continue
        parts, _ = ndimage.label(tissue)
        is_thick = radii_mm >= limit_mm
        whole_mm, thick_mm = (
            grid.points_mm(head.mr, np.insert(np.argwhere(pixels), axis, index, axis=1)[:, ::-1])
            for pixels in (np.isin(parts, parts[is_thick]), is_thick)
        )
        yield _Cut(side, whole_mm, float(radii_mm.max()), limit_mm, head.vertex_mm - thick_mm[:, 2])


def _reach_mm(head: HeadView) -> float:
    """How far tissue goes down under the cranium's centre, however the scan ends there."""
    near = np.hypot(*(head.points_mm - head.centre_mm)[:, :2].T) < 20
    lowest_mm = head.points_mm[near, 2].min(initial=head.vertex_mm)
    return float(head.vertex_mm - lowest_mm + POOL_MM)


def _points_cut_by_padding(head: HeadView) -> NDArray[np.float64]:
    """The largest plane along which tissue steps straight to zero. Masked air is curved."""
    rays = cast_vault_rays(head.mr, head.centre_mm, air=-1, order=0)
    blank_from_here = brightest_from_outside(rays) == 0
    step = (rays[:, :-1] > TISSUE_THRESHOLD) & blank_from_here[:, 1:]
    points = OFFSETS_MM[THROUGH_VAULT, :-1][step]
    if len(points) < 4:
        return np.empty((0, 3))
    from scipy.cluster.hierarchy import fclusterdata  # It is slow to import, and seldom needed.

    patch_of = fclusterdata(points, 25, "distance")
    patches = [points[patch_of == patch] for patch in set(patch_of)]
    flat = [
        patch
        for patch in patches
        if len(patch) > 3 and np.linalg.eigvalsh(np.cov(patch.T))[0] < FLAT_WITHIN_MM**2
    ]
    return np.asarray(head.centre_mm + max(flat, key=len, default=points[:0]))
