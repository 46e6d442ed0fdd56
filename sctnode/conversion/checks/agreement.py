"""How far the synthetic CTs of one head agree: from two scans, or by two methods."""

from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from sctnode.config.names import Check
from sctnode.conversion.findings import Finding, Verdict, round_away_from
from sctnode.conversion.methods import Conversion
from sctnode.imaging import grid
from sctnode.imaging.difference import mean_absolute_error
from sctnode.imaging.head import has_data
from sctnode.imaging.intensity import AIR_HU, BODY_ABOVE_HU, BONE_ABOVE_HU
from sctnode.imaging.places import Landmarks
from sctnode.imaging.rays import DIRECTIONS, THROUGH_VAULT
from sctnode.imaging.registration import SKULL_RADIUS_MM, cranium, register_cts
from sctnode.physics.calibration import Curve
from sctnode.physics.tracing import Medium, Rays, along

MAX_DEPTH_DIFFERENCE_MM = 3.5
MIN_BONE_DICE = 0.8
LOOK_FOR_CAUSE = "Look for motion, distortion or a scan of another patient."


class Agreement(NamedTuple):
    difference_hu: float  # This is the mean absolute difference in the body.
    bone_dice: float
    rays_mm: NDArray[np.float64]  # The first's water-equivalent depths less the second's.

    @property
    def depth_mm(self) -> float:
        """What 95% of the rays through the vault, from the skin to the centre, stay within."""
        return float(np.percentile(np.abs(self.rays_mm), 95))


def bone_dice(first_hu: NDArray[Any], second_hu: NDArray[Any]) -> float:
    first, second = first_hu > BONE_ABOVE_HU, second_hu > BONE_ABOVE_HU
    return float(2 * (first & second).sum() / max(first.sum() + second.sum(), 1))


def measure(
    first: Conversion, second: Conversion, centre_mm: NDArray[np.float64], curve: Curve
) -> Agreement:
    """Compare the crania after rigid registration, where both were scanned. Jaw and neck move.

    Parameters
    ----------
    first, second
        The two conversions.
    centre_mm
        The centre of the first one's cranium.
    curve
        The curve by which HU become water-equivalent depth.
    """
    ours = cranium(first.ct)
    to_second = sitk.Transform() if first.mr is second.mr else register_cts(ours, second.ct)
    theirs = sitk.Resample(second.ct, ours, to_second, sitk.sitkLinear, AIR_HU)
    scanned = _scanned(first.mr, ours) & grid.resample_mask(
        _scanned(second.mr, second.ct), ours, to_second
    )
    pair = [sitk.Mask(ct, scanned, AIR_HU) for ct in (ours, theirs)]
    our_hu, their_hu = map(sitk.GetArrayViewFromImage, pair)
    inwards = -DIRECTIONS[THROUGH_VAULT]
    rays = Rays(np.broadcast_to(centre_mm, inwards.shape), inwards)
    our_mm, their_mm = (along(Medium.of_ct(ct, curve), rays) for ct in pair)
    return Agreement(
        difference_hu=mean_absolute_error(our_hu, their_hu, BODY_ABOVE_HU),
        bone_dice=bone_dice(our_hu, their_hu),
        rays_mm=our_mm - their_mm,
    )


def _scanned(mr: sitk.Image, ct: sitk.Image) -> sitk.Image:
    """Return 1 where the MR has data. The blank padding of a reformatted scan is none."""
    return grid.image_like(has_data(mr, ct).view(np.uint8), ct)


def judge(agreement: Agreement, other_name: str, head: Landmarks) -> Finding:
    """The finding on two sequences, which is only noted if they agree."""
    depth_mm = round_away_from(MAX_DEPTH_DIFFERENCE_MM, agreement.depth_mm, 1)
    dice = round_away_from(MIN_BONE_DICE, agreement.bone_dice, 2)
    observation = (
        f"The CT from {other_name} differs by {depth_mm:.1f} mm of water-equivalent "
        f"depth (limit {MAX_DEPTH_DIFFERENCE_MM:g}) and by {agreement.difference_hu:.0f} HU, "
        f"with a bone Dice of {dice:.2f} (limit {MIN_BONE_DICE})."
    )
    by_depth = agreement.depth_mm, MAX_DEPTH_DIFFERENCE_MM, "mm"
    advice = f"One of them is wrong. {LOOK_FOR_CAUSE}"
    if agreement.depth_mm > MAX_DEPTH_DIFFERENCE_MM:
        worst = DIRECTIONS[THROUGH_VAULT][np.abs(agreement.rays_mm) > MAX_DEPTH_DIFFERENCE_MM]
        place = head.place_of(head.centre_mm + SKULL_RADIUS_MM * worst)
        return Finding(Check.AGREEMENT, observation, advice, *by_depth, place=place)
    if agreement.bone_dice < MIN_BONE_DICE:
        finding = Finding(Check.AGREEMENT, observation, advice, agreement.bone_dice, MIN_BONE_DICE)
        return finding.at(head.whole_head())
    return Finding(Check.AGREEMENT, observation, "They agree.", *by_depth, Verdict.CONVERT)


def not_comparable(other_name: str, cause: str) -> Finding:
    """The finding on a second scan that could not be converted or registered."""
    observation = f"The scan could not be compared with {other_name}: {cause}."
    return Finding(Check.AGREEMENT, observation, LOOK_FOR_CAUSE, "not comparable", "comparable")


def note_on_lookup(agreement: Agreement) -> Finding:
    """This never holds, as it mostly measures the tables' own error; see docs/lookup.md."""
    observation = (
        f"The look-up method differs by {agreement.depth_mm:.1f} mm of water-equivalent depth "
        f"(95% of rays through the vault; median {np.median(-agreement.rays_mm):+.1f} mm), "
        f"with a bone Dice of {agreement.bone_dice:.2f}."
    )
    advice = "It is the less accurate of the two."
    return Finding(
        Check.LOOKUP, observation, advice, agreement.depth_mm, "none", "mm", Verdict.CONVERT
    )


def note_without_lookup(cause: str) -> Finding:
    observation = f"The look-up method did not run: {cause}."
    advice = "The CT has no second opinion."
    return Finding(Check.LOOKUP, observation, advice, "not run", "none", effect=Verdict.CONVERT)
