"""Signal voids, as metal leaves them. The network would fill one with air or bone."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.config.names import Check
from sctnode.conversion.findings import Finding, Limit
from sctnode.imaging import grid
from sctnode.imaging.head_view import (
    BACKWARD_MM,
    BOX_MM,
    DEPTH_MM,
    LEFTWARD_MM,
    HeadView,
    between,
    distance_mm,
)
from sctnode.imaging.rays import DIRECTIONS

SEARCHED_DEPTH_MM = 190  # This reaches down to the teeth.
LARGEST_MM = 40  # A larger void holds a ball of this size too.
IN_CRANIUM = Limit(
    Check.SIGNAL_VOID,
    "The cranium has a void of {} mm radius",
    "Look for metal or a cavity there. With metal in a beam's path, plan on a real CT.",
    "mm",
    most=12,
)
# Sinuses, mastoids and teeth are dark too.
BELOW_CRANIUM = replace(
    IN_CRANIUM, observation="The face or skull base has a void of {} mm radius", most=18
)


def check_voids(head: HeadView) -> Iterator[Finding]:
    """Give a finding for each void that is too large, the largest first."""
    centres_mm, radii_mm, in_cranium = _balls_without_signal(head)
    limits = np.where(in_cranium, IN_CRANIUM.most, BELOW_CRANIUM.most)
    left = radii_mm > limits
    while left.any():
        largest = int(np.where(left, radii_mm, 0).argmax())
        centre_mm, radius_mm = centres_mm[largest], float(radii_mm[largest])
        reach_mm = radius_mm + BOX_MM  # The void's own centre lies between those that were tried.
        steps_mm = np.arange(-reach_mm, reach_mm + 1, BOX_MM)
        cube_mm = np.stack(np.meshgrid(steps_mm, steps_mm, steps_mm), axis=-1)
        ball_mm = centre_mm + cube_mm[np.linalg.norm(cube_mm, axis=-1) <= reach_mm]
        for finding in (IN_CRANIUM if in_cranium[largest] else BELOW_CRANIUM).judge(radius_mm):
            yield finding.at(head.place_of(ball_mm, 2 * reach_mm))
        left &= np.linalg.norm(centres_mm - centre_mm, axis=1) > radius_mm + radii_mm


def _balls_without_signal(
    head: HeadView,
) -> tuple[NDArray[np.float64], NDArray[np.float32], NDArray[np.bool_]]:
    """Their centres and radii, and whether each is centred in the cranium."""
    searched = between(DEPTH_MM, -np.inf, SEARCHED_DEPTH_MM)
    radii_mm = distance_mm((head.tissue | np.isnan(head.box))[searched])
    # Out in the open air, little of the neighbourhood is head.
    hemmed_in = ndimage.uniform_filter(head.solid[::2, ::2, ::2].astype(np.float32), 25) > 0.2
    dark = ((radii_mm > IN_CRANIUM.most) & (radii_mm < LARGEST_MM))[::2, ::2, ::2]
    centres = np.argwhere(dark & hemmed_in[: len(dark)]) * 2
    radii_mm = radii_mm[*centres.T]
    enclosed = _enclosed_share(head.solid, centres, radii_mm) >= 0.5
    # The hollow between neck and shoulder is enclosed too, but lies outside the patient.
    enclosed &= (DEPTH_MM[centres[:, 0]] < 150) | (np.abs(LEFTWARD_MM[centres[:, 2]]) < 55)
    # The skull base slopes down from the brow to the neck.
    depths_mm = DEPTH_MM[centres[:, 0]] + head.lost_at_top_mm
    above_base = depths_mm < 85 + 0.3 * BACKWARD_MM[centres[:, 1]]
    centres_mm = grid.points_mm(head.box_grid, centres[:, ::-1])
    return centres_mm[enclosed], radii_mm[enclosed], above_base[enclosed]


def _enclosed_share(
    body: NDArray[np.bool_], centres: NDArray[np.intp], radii_mm: NDArray[np.float32]
) -> NDArray[np.float64]:
    """In how many directions each ball meets the body. A void can bite into the skin."""
    # Many balls have the same radius, and so the same steps to the voxels around them.
    radii_mm, radius_of_ball = np.unique(radii_mm, return_inverse=True)
    reach = (np.outer(radii_mm, (1.2, 1.6, 2.0)) + 4) / BOX_MM
    steps = np.rint(reach[..., None, None] * DIRECTIONS[::50]).astype(int)
    margin = np.abs(steps).max(initial=0)
    padded = np.ascontiguousarray(np.pad(body, margin, "edge"))
    flat_centres, flat_steps = (centres + margin) @ padded.strides, steps @ padded.strides
    met = padded.ravel()[flat_centres[:, None, None] + flat_steps[radius_of_ball]]
    return np.asarray(met.any(axis=1).mean(axis=1))
