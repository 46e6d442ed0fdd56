"""The error in water-equivalent depth, from the skin through the vault to the brain's centre.

The images are a coronal or sagittal slice at 1 mm, with the row index rising to the vertex.
"""

from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.imaging.body import body_mask, brain_mask
from sctnode.imaging.intensity import AIR_HU, SIGNAL_THRESHOLD, SKIN_HU, normalise
from sctnode.imaging.masks import largest_parts
from sctnode.physics import tracing
from sctnode.physics.calibration import CONSENSUS_HEAD, Curve
from sctnode.training.data.gaps import RADII_MM, STEP_MM, Rays

DEGREES = np.arange(-60, 61, 5)  # from straight up
UNSEEN_SCALP_MM = 2.5


def patient_alone(ct_hu: NDArray[Any]) -> NDArray[Any]:
    """Turn the headrest and the mask into air. One voxel is kept for the skin's partial volume."""
    return np.where(ndimage.binary_dilation(largest_parts(body_mask(ct_hu))), ct_hu, AIR_HU)


def depths_mm(hu: NDArray[Any], rays: Rays, curve: Curve = CONSENSUS_HEAD) -> NDArray[np.float64]:
    """Return the water-equivalent depth of the rays' common start along each of them."""
    spr = tracing.Medium.of_ct(sitk.GetImageFromArray(hu[None].astype(np.float32)), curve)
    start, after_one_step = (np.pad(rays.points[::-1, :, n].T, [(0, 0), (0, 1)]) for n in (0, 1))
    return tracing.along(spr, tracing.Rays(start, (start - after_one_step) / STEP_MM))


def depth_errors_mm(
    ct_hu: NDArray[Any],
    sct_hu: NDArray[Any],
    curve: Curve = CONSENSUS_HEAD,
    degrees: NDArray[Any] = DEGREES,
) -> NDArray[np.float64]:
    """Return one value for each ray, positive where the synthetic CT stops protons sooner."""
    rays = Rays.from_centre(brain_mask(ct_hu), degrees)
    return depths_mm(sct_hu, rays, curve) - depths_mm(patient_alone(ct_hu), rays, curve)


def shows_the_skin(ct_hu: NDArray[Any], mr: NDArray[Any]) -> NDArray[np.bool_]:
    """Tell on which rays the MR's signal reaches the real skin.

    On the others, only a network that draws scalp which it cannot see would score well.
    """
    rays = Rays.from_centre(brain_mask(ct_hu), DEGREES)
    in_ct = rays.profiles(patient_alone(ct_hu), AIR_HU) > SKIN_HU
    in_mr = rays.profiles(normalise(mr)) > SIGNAL_THRESHOLD
    return np.asarray((in_ct * RADII_MM).max(1) - (in_mr * RADII_MM).max(1) < UNSEEN_SCALP_MM)
