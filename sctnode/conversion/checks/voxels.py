"""What the MR's voxels say about whether it is fit for planning."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from sctnode.config.names import Check
from sctnode.conversion.checks.coverage import check_coverage
from sctnode.conversion.checks.face import check_face
from sctnode.conversion.checks.header import THICKNESS
from sctnode.conversion.checks.position import check_position
from sctnode.conversion.checks.slices import check_motion, check_sharpness
from sctnode.conversion.checks.voids import check_voids
from sctnode.conversion.findings import Finding, Limit
from sctnode.imaging.head_view import (
    BACKWARD_MM,
    BOX_MM,
    DEPTH_MM,
    LEFTWARD_MM,
    HeadView,
    between,
)
from sctnode.imaging.rays import RADII_MM, brightest_from_outside, cast_vault_rays

SKULL_DEPTH_MM = 25
SPACING = replace(THICKNESS, observation="Voxels are {} mm apart")
LAYERS = Limit(
    Check.NOT_A_HEAD,
    "Scalp, skull and brain show in {}% of directions",
    "This may be a phantom, another body part or a skull-stripped brain. Send a whole head.",
    "%",
    least=40,
)
SIZE = replace(LAYERS, unit="mm")
LENGTH = replace(SIZE, observation="It is {} mm from front to back", least=150, most=250)
WIDTH = replace(SIZE, observation="It is {} mm from side to side", least=115, most=200)
BRAIN_SIGNAL = Limit(
    Check.SEQUENCE,
    "The brain has {}% of the signal of the head's other tissue",
    "This looks like a subtraction or a map. Send the anatomical scan itself.",
    "%",
    least=40,  # Anatomical scans have 75% or more.
)


def check_image(head: HeadView) -> Iterator[Finding]:
    """Run every check of a scan's voxels. Each finding has a place, if only the whole head."""
    for finding in _findings(head):
        yield finding if finding.place else finding.at(head.whole_head())


def _findings(head: HeadView) -> Iterator[Finding]:
    wrong_position = list(check_position(head))
    yield from wrong_position
    too_far_apart = list(SPACING.judge(round(max(head.spacing_mm), 2)))
    yield from too_far_apart
    yield from check_coverage(head)
    # Without a head and its brain, there is no face to miss and no cranium to have a void in.
    no_anatomy = [
        *islice(_check_is_head(head), 1),
        *BRAIN_SIGNAL.judge(_brain_signal_percent(head)),
    ]
    if no_anatomy:
        yield from no_anatomy
        return
    if not too_far_apart:
        yield from check_sharpness(head)
    yield from check_motion(head)
    if not wrong_position:
        yield from check_face(head)
    yield from check_voids(head)


def _check_is_head(head: HeadView) -> Iterator[Finding]:
    yield from LAYERS.judge(_layered_percent(head))
    outline = np.asarray(head.solid[between(DEPTH_MM, 0, 100)].any(axis=0))
    length, width = (np.count_nonzero(outline.any(axis=axis)) * BOX_MM for axis in (1, 0))
    yield from LENGTH.judge(length)
    yield from WIDTH.judge(width)


def _layered_percent(head: HeadView) -> float:
    """How much of the vault has a dark layer under its surface, as bone is in every sequence."""
    rays = cast_vault_rays(head.mr, head.centre_mm, air=0)
    brightest_inside = np.maximum.accumulate(rays, axis=1)
    brightest_outside = brightest_from_outside(rays)
    surface_mm = np.count_nonzero(brightest_outside > head.threshold, axis=1)[:, None]
    shallow = (surface_mm - SKULL_DEPTH_MM < RADII_MM) & (surface_mm > RADII_MM)
    dark = rays < 0.5 * np.minimum(brightest_inside, brightest_outside)
    return 100 * float((dark & shallow).any(axis=1).mean())


def _brain_signal_percent(head: HeadView) -> float:
    depth, backward, leftward = np.ix_(DEPTH_MM, BACKWARD_MM, LEFTWARD_MM)
    in_any_brain = ((depth - 62) / 38) ** 2 + (backward / 60) ** 2 + (leftward / 46) ** 2 < 1
    signal = head.box[in_any_brain & np.isfinite(head.box)]
    return 100 * float(np.median(signal)) if signal.size else 100
