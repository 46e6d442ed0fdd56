"""What the MR's voxels say about whether it is fit for planning."""

from collections.abc import Iterator

import numpy as np
import SimpleITK as sitk

from sctnode.conversion.coverage import check_coverage
from sctnode.conversion.findings import Check, Finding
from sctnode.conversion.head import standard_image
from sctnode.conversion.intensity import SIGNAL_THRESHOLD, TISSUE_THRESHOLD
from sctnode.conversion.rays import RADII_MM, THROUGH_VAULT, brightest_from_outside, cast_rays

MAX_SLICE_SPACING_MM = 3.0
SKULL_DEPTH_MM = 25
MIN_LAYERED_PERCENT = 40


def check_image(mr: sitk.Image) -> Iterator[Finding]:
    if (spacing_mm := max(mr.GetSpacing())) > MAX_SLICE_SPACING_MM + 0.01:
        yield Finding(
            Check.SLICE_SPACING,
            f"Voxels are {spacing_mm:.2f} mm apart; the limit is {MAX_SLICE_SPACING_MM:g} mm. "
            "Thin bone is lost in thick slices. Use a 3D scan.",
        )
    mr = standard_image(mr)
    yield from check_coverage(mr)
    if (percent := _layered_percent(mr)) < MIN_LAYERED_PERCENT:
        yield Finding(
            Check.NOT_A_HEAD,
            f"Scalp, skull and brain show in {percent:.0f}% of directions; a head needs "
            f"{MIN_LAYERED_PERCENT}%. This may be a phantom or another body part.",
        )


def _layered_percent(mr: sitk.Image) -> float:
    """How much of the vault has a dark layer under its surface, as bone is in every sequence."""
    rays = cast_rays(mr, TISSUE_THRESHOLD, air=0)[THROUGH_VAULT]
    brightest_inside = np.maximum.accumulate(rays, axis=1)
    brightest_outside = brightest_from_outside(rays)
    surface_mm = np.count_nonzero(brightest_outside > SIGNAL_THRESHOLD, axis=1)[:, None]
    shallow = (surface_mm - SKULL_DEPTH_MM < RADII_MM) & (surface_mm > RADII_MM)
    dark = rays < 0.5 * np.minimum(brightest_inside, brightest_outside)
    return 100 * float((dark & shallow).any(axis=1).mean())
