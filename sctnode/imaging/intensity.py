"""One intensity scale for every MR, in training and in use, and the CT's thresholds."""

import numpy as np
from numpy.typing import NDArray

from sctnode.config.errors import SctError

BRIGHTEST = 6.0  # This is a multiple of the mean of tissue.
TISSUE_THRESHOLD = 0.3  # Air, bone and noise lie below this.
SIGNAL_THRESHOLD = 0.15  # This is low enough for skin in a coil's shadow.
POOL_MM = 4  # Noise averages out over this distance.
AIR_HU = -1000
SKIN_HU = -400
BODY_ABOVE_HU, BONE_ABOVE_HU = -200, 300  # The published methods use these.
_SAMPLES = 500_000


def normalise(mr: NDArray[np.generic]) -> NDArray[np.float32]:
    """Scale so that air is near 0 and tissue averages 1, however much air is in view."""
    # Resampling tools pad with NaN where they had no data.
    finite = np.isfinite(mr)
    all_finite = finite.all()
    usable = mr.ravel() if all_finite else mr[finite]
    sample = np.sort(usable[:: usable.size // _SAMPLES | 1].astype(np.float32))
    darkest, brightest = np.percentile(sample, [1, 99.9]).tolist() if sample.size else (0, 0)
    if brightest <= darkest:
        raise SctError("the MR is blank: its voxels have one value")
    sample = np.minimum(sample, brightest) - darkest
    threshold = 0.1 * (brightest - darkest)
    for _ in range(6):
        tissue_mean = sample[sample.searchsorted(np.float32(threshold), "right") :].mean()
        threshold = TISSUE_THRESHOLD * tissue_mean
    values: NDArray[np.float32] = np.subtract(mr, darkest, dtype=np.float32)
    values /= tissue_mean
    if not all_finite:
        values[~finite] = 0
    return values.clip(0, BRIGHTEST, out=values)
