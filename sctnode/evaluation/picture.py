"""Pictures of an MR with a CT, in three planes."""

from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from matplotlib.figure import Figure
from numpy.typing import NDArray

from sctnode.conversion import grid
from sctnode.conversion.head import standard_image
from sctnode.evaluation.body import SKIN_HU
from sctnode.evaluation.image_error import BONE_ABOVE_HU

MR_WINDOW = (0, 2.3)


def _planes(voxels: NDArray[Any], centre: NDArray[Any]) -> list[NDArray[Any]]:
    z, y, x = centre.astype(int)
    return [voxels[z], voxels[::-1, y], voxels[::-1, :, x]]


def save_overlay(mr: sitk.Image, ct: sitk.Image, path: Path) -> None:
    """The CT's bone and skin as lines on a normalised MR of the same grid."""
    signal, hu = sitk.GetArrayFromImage(mr), sitk.GetArrayFromImage(ct)
    centre = np.median(np.argwhere(signal > signal.mean()), axis=0)
    views = zip(_planes(signal, centre), _planes(hu, centre), strict=True)
    planes = [view for view in views if min(view[0].shape) > 1]
    figure = Figure(figsize=(5 * len(planes), 5.3), facecolor="black", layout="constrained")
    figure.suptitle("MR, with the CT's bone in orange and its skin in blue", color="white")
    for panel, (grey, lines) in zip(
        figure.subplots(1, len(planes), squeeze=False)[0], planes, strict=True
    ):
        panel.imshow(grey, cmap="gray", clim=MR_WINDOW)
        panel.contour(
            lines, [SKIN_HU, BONE_ABOVE_HU], colors=["deepskyblue", "orange"], linewidths=0.7
        )
        panel.set_axis_off()
    figure.savefig(path, dpi=110)


def save_picture(mr: sitk.Image, ct: sitk.Image, path: Path) -> None:
    """`ct` is axial with cubic voxels. The patient's left is on the right, as radiologists read."""
    hu = sitk.GetArrayFromImage(ct)
    signal = sitk.GetArrayFromImage(grid.resample(standard_image(mr), ct, outside=0))
    centre = np.median(np.argwhere(hu > BONE_ABOVE_HU), axis=0)
    depth, rows, columns = hu.shape
    figure = Figure(figsize=(9, 7.2), facecolor="black", layout="constrained")
    axes = figure.subplots(2, 3, width_ratios=(columns * depth / rows, columns, rows))
    for row, name, voxels, window in (
        (axes[0], "MR", signal, MR_WINDOW),
        (axes[1], "Synthetic CT", hu, (-1000, 1600)),
    ):
        for panel, plane in zip(row, _planes(voxels, centre), strict=True):
            panel.imshow(plane, cmap="gray", clim=window)
            panel.set_axis_off()
        row[0].set_title(name, color="white", loc="left")
    figure.savefig(path, dpi=110)
