"""A picture of an MR above its synthetic CT, in three planes."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from matplotlib.figure import Figure

from sctnode.conversion import grid
from sctnode.conversion.head import standard_image
from sctnode.evaluation.image_error import BONE_ABOVE_HU


def save_picture(mr: sitk.Image, ct: sitk.Image, path: Path) -> None:
    """`ct` is axial with cubic voxels. The patient's left is on the right, as radiologists read."""
    hu = sitk.GetArrayFromImage(ct)
    signal = sitk.GetArrayFromImage(grid.resample(standard_image(mr), ct, outside=0))
    z, y, x = np.median(np.argwhere(hu > BONE_ABOVE_HU), axis=0).astype(int)
    depth, rows, columns = hu.shape
    figure = Figure(figsize=(9, 7.2), facecolor="black", layout="constrained")
    axes = figure.subplots(2, 3, width_ratios=(columns * depth / rows, columns, rows))
    for row, name, voxels, window in (
        (axes[0], "MR", signal, (0, 2.3)),
        (axes[1], "Synthetic CT", hu, (-1000, 1600)),
    ):
        planes = voxels[z], voxels[::-1, y], voxels[::-1, :, x]
        for panel, plane in zip(row, planes, strict=True):
            panel.imshow(plane, cmap="gray", clim=window)
            panel.set_axis_off()
        row[0].set_title(name, color="white", loc="left")
    figure.savefig(path, dpi=110)
