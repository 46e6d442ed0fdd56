"""Whether the slices of a scan belong together: none is blank, displaced or smeared."""

from collections.abc import Iterator
from itertools import chain, islice, permutations

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.config.names import Check
from sctnode.conversion.findings import Finding, Limit
from sctnode.imaging import grid
from sctnode.imaging.head_view import BOX_MM, DEPTH_MM, HeadView, between

FEWEST_SLICES = 20
SCAN_AGAIN = "The patient probably moved. Scan again."
# A 2D scan takes its slices in two or three interleaved passes. In a still head, neighbouring
# slices are more alike than those of one pass, by about these ratios at most.
INTERLEAVED = {
    passes: Limit(
        Check.MOTION,
        f"Neighbouring slices differ {{}} times as much as those {passes} apart",
        SCAN_AGAIN,
        "",
        most=most,
        decimals=2,
    )
    for passes, most in {2: 0.85, 3: 0.72}.items()
}
STEP = Limit(
    Check.MOTION,
    "Two neighbouring slices differ {} times as much as those around them",
    SCAN_AGAIN,
    "",
    most=3,
    decimals=1,
)
JUMP = Limit(
    Check.MOTION,
    "The head jumps by {} mm from one slice to the next",
    SCAN_AGAIN,
    "mm",
    most=3,
)
SHARPNESS = Limit(
    Check.SLICE_SPACING,
    "The slices are much thicker than their spacing: across them, the head is {}% as sharp",
    "Thin bone is lost in thick slices. Send the original of a 3D scan.",
    "%",
    least=36,  # Scans in 3 mm slices have 40% or more.
)


def check_blank_slices(stored: sitk.Image, head: HeadView) -> Iterator[Finding]:
    """Find slices of one value within the head. Finer slices are averaged later, so look now."""
    voxels = sitk.GetArrayViewFromImage(stored)
    bright = voxels > np.nanmean(voxels[::2, ::2, ::2])
    for axis in range(3):
        others = tuple({0, 1, 2} - {axis})
        areas = bright.sum(axis=others, dtype=np.int32)
        head_on_both_sides = _lower_of_peaks(areas) > 0.05 * areas.max()
        suspects = np.flatnonzero(
            head_on_both_sides & np.isin(areas, (0, bright.size // len(areas)))
        )
        blank = [index for index in suspects if _has_one_value(voxels.take(index, axis))]
        if blank and _borders_on_tissue(areas, blank):
            observation = f"{len(blank)} slice(s) within the head are blank."
            advice = "Send the complete series again."
            finding = Finding(Check.SLICE_POSITIONS, observation, advice, len(blank), 0, "slices")
            indices = grid.indices_xyz(stored, head.points_mm)[:, 2 - axis]
            apart = np.abs(indices[:, None] - blank).min(axis=1)
            yield finding.at(head.place_of(head.points_mm[apart < apart.min() + 2]))
            return


def _lower_of_peaks(areas: NDArray[np.int_]) -> NDArray[np.int_]:
    """For each slice, the largest area on whichever side of it has less."""
    rising, falling = np.maximum.accumulate(areas), np.maximum.accumulate(areas[::-1])[::-1]
    return np.asarray(np.minimum(rising, falling))


def _has_one_value(pixels: NDArray[np.generic]) -> bool:
    values = np.nan_to_num(pixels)
    return bool((values == values.flat[0]).all())


def _borders_on_tissue(areas: NDArray[np.int_], blank: list[np.intp]) -> bool:
    """Where air is masked, blank slices can also lie between the head and a marker or a cushion."""
    beside = [index + step for index in blank for step in (-1, 1) if index + step not in blank]
    return bool(np.sort(areas.take(beside, mode="clip"))[-2:].min() > 0.03 * areas.max())


def check_motion(head: HeadView) -> Iterator[Finding]:
    """Give the first sign that the patient moved between slices."""
    yield from islice(chain(_check_changes(head), _check_jumps(head)), 1)


def _check_changes(head: HeadView) -> Iterator[Finding]:
    """Compare each slice with the next ones, along each axis, as a volume's slices may be any."""
    for axis in range(3):
        slices = _coarse_slices(head.mr, axis)
        # The step from blank padding to the first real slice is not motion.
        has_signal = np.flatnonzero(slices.mean(axis=(1, 2)) > 0.03 * slices.mean())
        slices = slices[has_signal[0] : has_signal[-1] + 1]
        if len(slices) < FEWEST_SLICES:
            continue
        changes = _changes(slices, 1)
        for passes, limit in INTERLEAVED.items():
            for finding in limit.judge(float(changes.mean() / _changes(slices, passes).mean())):
                yield finding.at(head.whole_head())
        usual = np.maximum(ndimage.median_filter(changes, 9), np.median(changes))
        steps = changes / np.maximum(usual, 1e-6)
        for finding in STEP.judge(float(steps.max())):
            indices = grid.indices_xyz(head.mr, head.points_mm)[:, 2 - axis]
            apart = np.abs(indices - (has_signal[0] + steps.argmax() + 0.5))
            yield finding.at(head.place_of(head.points_mm[apart < apart.min() + 2]))


def _check_jumps(head: HeadView) -> Iterator[Finding]:
    """The cranium's outline moves smoothly from slice to slice, unless the patient moved."""
    cranium = between(DEPTH_MM, 10, 110)
    for axis, along in permutations(range(3), 2):
        if along == 0:
            continue  # The box holds no lower end of the head.
        tissue = np.moveaxis(head.tissue[cranium], (axis, along), (0, 2))
        ends_mm = BOX_MM * np.stack([tissue.argmax(axis=2), -tissue[..., ::-1].argmax(axis=2)])
        crosses_head = tissue.sum(axis=2) * BOX_MM > 80
        # Resampling spreads a jump over two slices.
        in_both = crosses_head[2:] & crosses_head[:-2]
        large = np.flatnonzero(in_both.sum(axis=1) * BOX_MM > 50)
        if len(large) < FEWEST_SLICES:
            continue
        # A line has moved as far as both its ends have. They part where the head merely widens.
        first_mm, last_mm = ends_mm[:, 2:] - ends_mm[:, :-2]
        shared_mm = np.median([first_mm, last_mm, np.zeros_like(first_mm)], axis=0)
        moves_mm = np.array([np.median(shared_mm[index, in_both[index]]) for index in large])
        jumps_mm = np.abs(moves_mm - ndimage.median_filter(moves_mm, 7))
        for finding in JUMP.judge(float(jumps_mm.max())):
            there = np.zeros_like(head.solid)
            np.moveaxis(there[cranium], axis, 0)[large[jumps_mm.argmax()] + 1] = True
            yield finding.at(head.place_in_box(there & head.solid))


def _coarse_slices(mr: sitk.Image, axis: int) -> NDArray[np.float32]:
    """Average each slice over about 4 mm, so that noise does not count as change."""
    factors = np.rint(4 / np.array(mr.GetSpacing())).clip(1, mr.GetSize()).astype(int)
    factors[2 - axis] = 1
    return np.moveaxis(sitk.GetArrayFromImage(sitk.BinShrink(mr, factors.tolist())), axis, 0)


def _changes(slices: NDArray[np.float32], apart: int) -> NDArray[np.float32]:
    return np.asarray(np.abs(slices[apart:] - slices[:-apart]).mean(axis=(1, 2)))


def check_sharpness(head: HeadView) -> Iterator[Finding]:
    """Find overlapping slabs, whatever the header says of their thickness."""
    cranium = ndimage.gaussian_filter(head.box[between(DEPTH_MM, 0, 110)], 0.5)
    curvatures = [np.sqrt(np.nanmean(np.diff(cranium, 2, axis) ** 2)) for axis in range(3)]
    yield from SHARPNESS.judge(float(100 * min(curvatures) / max(curvatures)))
