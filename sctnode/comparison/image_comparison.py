"""Two CTs compared as images: the errors in HU, the overlap of their bone, and SSIM."""

from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.comparison.pair import Pair
from sctnode.dicom_io.processes import in_threads
from sctnode.imaging import grid
from sctnode.imaging.intensity import BODY_ABOVE_HU, BONE_ABOVE_HU, SKIN_HU
from sctnode.imaging.slabs import for_slabs

BIN_HU = 100
BIN_EDGES_HU = np.arange(-1100, 3001, BIN_HU)  # A bin includes its upper edge; the last is open.
SSIM_WINDOW = 7
SSIM_VOXEL_MM = 1.2  # Finer voxels are averaged, so that the window is of like size on any CT.
SSIM_RANGE_HU = 5000  # This is -1000 to 4000 HU, as for the published network.
SSIM_SLICES_AT_ONCE = 24
AIR, SOFT_TISSUE, BONE = SHOWN_AS = range(3)  # This is what the synthetic CT shows in a voxel.


class Tally(NamedTuple):
    """Sums over the compared voxels, each as [bin of the real HU, what the synthetic CT shows]."""

    voxels: NDArray[np.float64]
    error_hu: NDArray[np.float64]
    absolute_error_hu: NDArray[np.float64]

    def mae_and_bias_hu(self, bins: NDArray[np.bool_]) -> tuple[float | None, float | None]:
        """Both are None if these bins are empty."""
        voxels, error_hu, absolute_error_hu = (float(sums[bins].sum()) for sums in self)
        return (absolute_error_hu / voxels, error_hu / voxels) if voxels else (None, None)


def tally_errors(pair: Pair, labels: sitk.Image, count: int = 1) -> list[Tally]:
    """Go through both CTs once, for a tally of each label from 1 to `count`. A mask is label 1."""
    shape = count, len(BIN_EDGES_HU), len(SHOWN_AS)

    def tally(label: NDArray[Any], real: NDArray[Any], synthetic: NDArray[Any]) -> NDArray[Any]:
        counted = label > 0
        label, real, synthetic = label[counted], real[counted], synthetic[counted]
        bins = np.ceil((real - BIN_EDGES_HU[1].item()) / BIN_HU).clip(0, shape[1] - 1)
        shown_as = np.add(synthetic > SKIN_HU, synthetic > BONE_ABOVE_HU, dtype=np.int16)
        cells = (((label - 1) * np.float32(shape[1]) + bins) * shape[2] + shown_as).astype(int)
        error_hu = (synthetic - real).astype(float)
        weights = None, error_hu, np.abs(error_hu)
        return np.array([np.bincount(cells, each, int(np.prod(shape))) for each in weights])

    sums = np.sum(for_slabs(tally, labels, pair.ct, pair.sct), axis=0).reshape(-1, *shape)
    return [Tally(*sums[:, label]) for label in range(count)]


def errors_in_hu(tally: Tally) -> dict[str, float | None]:
    """The real CT decides what is body and bone. None means that there are no such voxels."""
    is_bone = BIN_EDGES_HU >= BONE_ABOVE_HU
    mae_body_hu, bias_hu = tally.mae_and_bias_hu(BIN_EDGES_HU >= BODY_ABOVE_HU)
    mae_bone_hu, bias_bone_hu = tally.mae_and_bias_hu(is_bone)
    real, synthetic = tally.voxels[is_bone], tally.voxels[:, BONE]
    dice = 2 * real[:, BONE].sum() / (real.sum() + synthetic.sum()) if real.any() else None
    return {
        "mae_body_hu": mae_body_hu,
        "mae_bone_hu": mae_bone_hu,
        "bias_hu": bias_hu,
        "bias_bone_hu": bias_bone_hu,
        "bone_dice": dice,
    }


def compare_images(pair: Pair, mask: sitk.Image, tally: Tally) -> dict[str, Any]:
    """Return the image figures that docs/evaluation.md describes, for a mask and its tally."""
    by_bin, by_threshold = [], []
    for edge, voxels in zip(BIN_EDGES_HU.tolist(), tally.voxels.sum(axis=1), strict=True):
        if voxels:
            mae_hu, bias_hu = tally.mae_and_bias_hu(np.equal(BIN_EDGES_HU, edge))
            by_bin.append(
                {"above_hu": edge, "voxels": int(voxels), "mae_hu": mae_hu, "bias_hu": bias_hu}
            )
            mae_hu, _ = tally.mae_and_bias_hu(edge <= BIN_EDGES_HU)
            by_threshold.append({"above_hu": edge, "mae_hu": mae_hu})
    return errors_in_hu(tally) | {
        "ssim": ssim(pair.ct, pair.sct, mask),
        "by_bin": by_bin,
        "by_threshold": by_threshold,
    }


def ssim(ct: sitk.Image, sct: sitk.Image, mask: sitk.Image) -> float:
    """The structural similarity of Wang et al., with a cubic window."""
    binned = [grid.bin_voxels(image, SSIM_VOXEL_MM) for image in (ct, sct)]
    counted = sitk.GetArrayFromImage(grid.resample_mask(mask, binned[0])) > 0

    def similarities(first: int) -> NDArray[np.float32]:
        own = np.zeros(counted.shape, bool)
        own[first : first + SSIM_SLICES_AT_ONCE] = counted[first : first + SSIM_SLICES_AT_ONCE]
        if not own.any():
            return np.empty(0, np.float32)
        box = grid.box_around(own, SSIM_WINDOW // 2)
        x, y = (
            (sitk.GetArrayViewFromImage(i)[box] + 1000) / np.float32(SSIM_RANGE_HU) for i in binned
        )
        mean_x, mean_y, squares, product = (
            ndimage.uniform_filter(term, SSIM_WINDOW)[own[box]]
            for term in (x, y, x * x + y * y, x * y)
        )
        mean_squares, mean_product = mean_x**2 + mean_y**2, mean_x * mean_y
        luminance = (2 * mean_product + 0.01**2) / (mean_squares + 0.01**2)
        structure = (2 * (product - mean_product) + 0.03**2) / (squares - mean_squares + 0.03**2)
        return np.asarray(luminance * structure)

    parts = in_threads(similarities, range(0, len(counted), SSIM_SLICES_AT_ONCE))
    return float(np.concatenate(parts).mean(dtype=np.float64))
