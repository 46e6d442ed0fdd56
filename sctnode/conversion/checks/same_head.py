"""Whether two scans show one person, whatever their sequences.

The folds of a brain are as personal as a fingerprint, and their edges lie in the same places in
every sequence. So the edges of two scans of one person line up sharply, and stop doing so when
one scan is shifted by a few millimetres. Those of two people line up equally badly either way.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.config.errors import SctError
from sctnode.config.names import Check
from sctnode.conversion.checks.agreement import not_comparable
from sctnode.conversion.findings import Finding, Limit
from sctnode.dicom_io.reading.stacks import Stack
from sctnode.imaging import grid
from sctnode.imaging.head_view import BACKWARD_MM, DEPTH_MM, LEFTWARD_MM, HeadView, between
from sctnode.imaging.registration import Centred, register

CRANIUM = between(DEPTH_MM, -10, 130)
SHIFT_VOXELS = 2
LEAST_SHARED_BRAIN = 0.5
WHOLE_HEAD_MM = 100
LEAST_MATCH = 0.13  # Scans of one person reach 0.25 or more, and those of two stay under 0.1.
ADVICE = "Look for a scan of another patient, as when an exam was left open, or for heavy motion."


def _cortex() -> tuple[tuple[slice, ...], NDArray[np.bool_]]:
    """A shell within any adult's brain, without the midline and the ventricles that all share."""
    depth, backward, leftward = np.ix_(DEPTH_MM[CRANIUM], BACKWARD_MM, LEFTWARD_MM)
    radius = np.sqrt(((depth - 66) / 48) ** 2 + (backward / 72) ** 2 + (leftward / 56) ** 2)
    shell = (radius > 0.55) & (radius < 1) & (depth < 85) & (np.abs(leftward) > 10)
    (bounds,) = ndimage.find_objects(shell.view(np.uint8))
    return bounds, shell[bounds]


_AROUND_CORTEX, _CORTEX = _cortex()


def could_show_whole_head(source: Stack | Path) -> bool:
    """Whether a stack that is not meant for planning is large enough to be worth comparing."""
    if not (isinstance(source, Stack) and source.has_geometry):
        return False
    # Planes at right angles to each other make separate stacks, so this is one stack's reach.
    return bool(source.offsets_mm[-1, 2] >= WHOLE_HEAD_MM and source.spacing_mm[2] <= 6)


def make_thumbnail(head: HeadView) -> sitk.Image:
    """The cranium at 2 mm, with NaN beyond the field of view."""
    thumbnail: sitk.Image = grid.image_like(np.minimum(head.box, 3), head.box_grid)[:, :, CRANIUM]
    return thumbnail


def check_same_head(first: sitk.Image, second: sitk.Image, second_name: str) -> Iterator[Finding]:
    """Compare two thumbnails. Those that share too little of the brain give no finding."""
    try:
        match = measure_match(first, second)
    except SctError as error:
        yield not_comparable(second_name, str(error))
        return
    observation = f"The brain in {second_name} is not the same: their folds match by {{}}"
    if match is not None:
        limit = Limit(Check.AGREEMENT, observation, ADVICE, "", least=LEAST_MATCH, decimals=2)
        yield from limit.judge(match)


def measure_match(first: sitk.Image, second: sitk.Image) -> float | None:
    """About 0 for two people and up to 1 for one, or None if they share too little."""
    # Most patients lie still between scans, which spares the registration.
    match = _match(first, second, sitk.Transform())
    if match is not None and match >= LEAST_MATCH:
        return match
    moved = register(_centred(first), _centred(second), voxels_mm=(8, 4), samples=4000)
    return _match(first, second, moved)


def _centred(thumbnail: sitk.Image) -> Centred:
    image = grid.image_like(np.nan_to_num(sitk.GetArrayViewFromImage(thumbnail)), thumbnail)
    return Centred(image, grid.corners_mm(thumbnail).mean(axis=0))


def _match(first: sitk.Image, second: sitk.Image, to_second: sitk.Transform) -> float | None:
    around_cortex = first[_AROUND_CORTEX[::-1]]
    resampled = sitk.Resample(second, around_cortex, to_second, sitk.sitkLinear, np.nan)
    ours, theirs = _gradients(around_cortex), _gradients(resampled)
    if np.isfinite(ours + theirs).all(axis=0)[_CORTEX].mean() < LEAST_SHARED_BRAIN:
        return None
    shifted = (
        np.roll(theirs, shift, axis) for axis in (2, 3) for shift in (-SHIFT_VOXELS, SHIFT_VOXELS)
    )
    by_chance = np.mean([_alignment(ours, gradients) for gradients in shifted])
    return float((_alignment(ours, theirs) - by_chance) / max(1 - by_chance, 1e-6))


def _gradients(image: sitk.Image) -> NDArray[np.float32]:
    return np.array(np.gradient(ndimage.gaussian_filter(sitk.GetArrayViewFromImage(image), 0.6)))


def _alignment(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    """The mean squared cosine between two fields of gradients, in which weak edges count less."""
    pair = np.stack([each.reshape(3, -1).compress(_CORTEX.ravel(), 1) for each in (first, second)])
    pair = pair.compress(np.isfinite(pair).all(axis=(0, 1)), axis=-1)
    lengths = np.linalg.norm(pair, axis=1) + 1e-9
    cosines = (pair[0] * pair[1]).sum(axis=0) / lengths.prod(axis=0)
    weights = np.minimum(lengths, np.percentile(lengths, 60, axis=1, keepdims=True)).prod(axis=0)
    return float(np.average(cosines**2, weights=weights))
