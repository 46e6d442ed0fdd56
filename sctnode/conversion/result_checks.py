"""Whether the synthetic CT could be a real head."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from sctnode.conversion.findings import Check, Finding
from sctnode.conversion.intensity import AIR_HU
from sctnode.conversion.rays import RADII_MM, THROUGH_VAULT, cast_rays

BONE_HU = 200
MIN_CLOSED_PERCENT = 97
CRANIAL_VOLUME_ML = (900, 2200)
BRAIN_HU = (10, 55)


class Skull(NamedTuple):
    closed_percent: float  # of the rays that point above the horizontal
    volume_ml: float
    brain_hu: float


def check_result(ct: sitk.Image) -> Iterator[Finding]:
    skull = measure_skull(ct)
    faults = []
    if skull.closed_percent < MIN_CLOSED_PERCENT:
        faults.append(f"the vault is {skull.closed_percent:.0f}% closed, not {MIN_CLOSED_PERCENT}%")
    for name, value, (low, high), unit in (
        ("the skull holds", skull.volume_ml, CRANIAL_VOLUME_ML, "ml"),
        ("the brain has", skull.brain_hu, BRAIN_HU, "HU"),
    ):
        if not low <= value <= high:
            faults.append(f"{name} {value:.0f} {unit}, not {low} to {high}")
    if faults:
        yield Finding(
            Check.SKULL,
            f"The result is no plausible head: {'; '.join(faults)}. "
            "Check that the MR shows a whole head, and look for surgery or artefacts.",
        )


def measure_skull(ct: sitk.Image) -> Skull:
    """Follow each ray as far as the first bone or air."""
    rays = cast_rays(ct, tissue_above=-500, air=AIR_HU)
    # A calcified pineal gland or falx is not the skull.
    wall = ((rays > BONE_HU) | (rays < -500)) & (RADII_MM > 25)
    radius_mm = np.where(wall.any(axis=1), RADII_MM[wall.argmax(axis=1)], RADII_MM[-1])
    closed = ((rays > BONE_HU) & wall)[THROUGH_VAULT].any(axis=1)
    return Skull(
        closed_percent=100 * float(closed.mean()),
        volume_ml=float(4 / 3 * np.pi * np.mean(radius_mm**3) / 1000),
        brain_hu=float(np.median(rays[radius_mm[:, None] - 5 > RADII_MM])),
    )
