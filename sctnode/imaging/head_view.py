"""One look at an MR that all checks of its voxels share: where the head is, and a box around it."""

from functools import cached_property

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from sctnode.imaging import grid
from sctnode.imaging.head import head_points_mm, standard_image
from sctnode.imaging.intensity import SIGNAL_THRESHOLD, TISSUE_THRESHOLD
from sctnode.imaging.masks import dilate, erode, largest_parts
from sctnode.imaging.places import Landmarks, Place
from sctnode.imaging.rays import mean_above_face_mm

BOX_MM = 2.0
HEAD_RADIUS_MM = 85
# The box's axes. Depth counts down from the top of the head, the others from the cranium's centre.
DEPTH_MM = np.arange(-10, 211, BOX_MM)
BACKWARD_MM = np.arange(-150, 131, BOX_MM)
LEFTWARD_MM = np.arange(-110, 111, BOX_MM)


class HeadView(Landmarks):
    """An MR as a standard image, with the place of its head. Each scan gets one, made once.

    Parameters
    ----------
    mr
        The scan as it was stored, in any orientation and on any scale of intensity.
    """

    def __init__(self, mr: sitk.Image) -> None:
        self.spacing_mm = mr.GetSpacing()
        self.mr = standard_image(mr)
        self.points_mm = head_points_mm(self.mr, TISSUE_THRESHOLD)
        super().__init__(mean_above_face_mm(self.points_mm), float(self.points_mm[:, 2].max()))

    @cached_property
    def box_grid(self) -> sitk.Image:
        """An empty image with the box's place in the patient."""
        box = sitk.Image(len(LEFTWARD_MM), len(BACKWARD_MM), len(DEPTH_MM), sitk.sitkUInt8)
        x, y, _ = self.centre_mm
        box.SetOrigin((x + LEFTWARD_MM[0], y + BACKWARD_MM[0], self.vertex_mm - DEPTH_MM[0]))
        box.SetSpacing((BOX_MM,) * 3)
        box.SetDirection((1, 0, 0, 0, 1, 0, 0, 0, -1))
        return box

    def place_in_box(self, mask: NDArray[np.bool_], size_mm: float | None = None) -> Place:
        """The place of the marked voxels of the box. With none marked, it is the whole head."""
        if not mask.any():
            return self.whole_head()
        return self.place_of(grid.points_mm(self.box_grid, np.argwhere(mask)[:, ::-1]), size_mm)

    def sample_box(self, image: sitk.Image, outside: float) -> NDArray[np.float32]:
        """An image in the MR's frame of reference, as [depth, backward, leftward]."""
        return sitk.GetArrayFromImage(grid.resample(image, self.box_grid, outside))

    @cached_property
    def box(self) -> NDArray[np.float32]:
        """The MR, with NaN beyond its field of view."""
        return self.sample_box(grid.bin_voxels(self.mr, BOX_MM + 0.3), outside=np.nan)

    @cached_property
    def threshold(self) -> float:
        """A signal that is above the noise in air, and below skin in a coil's shadow."""
        noise = np.median(np.append(self.box[self.box < TISSUE_THRESHOLD], 0))
        return float(np.clip(2 * noise, SIGNAL_THRESHOLD, TISSUE_THRESHOLD))

    @cached_property
    def tissue(self) -> NDArray[np.bool_]:
        """The voxels of the box that have signal and belong to the body."""
        return largest_parts(self.box > self.threshold)

    @cached_property
    def solid(self) -> NDArray[np.bool_]:
        """The head with its skull filled in, and without ears, markers and other thin parts."""
        return dilate(erode(dilate(self.tissue, 3), 6), 3)

    @cached_property
    def lost_at_top_mm(self) -> float:
        """How much the field of view cuts off the top of the head, judged as if it were a ball."""
        above, below = np.searchsorted(DEPTH_MM, [-8, 8])
        if not np.isnan(self.box[above][self.solid[below]]).any():
            return 0.0
        cut_mm2 = np.count_nonzero(self.solid[below]) * BOX_MM**2 / np.pi
        cap_mm = HEAD_RADIUS_MM - np.sqrt(max(HEAD_RADIUS_MM**2 - cut_mm2, 0))
        return float(max(cap_mm - DEPTH_MM[below], 0))


def distance_mm(mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """The distance from each voxel of a box to the nearest one of the mask."""
    image = sitk.GetImageFromArray(mask.astype(np.uint8))
    distance = sitk.SignedMaurerDistanceMap(image, squaredDistance=False)
    return np.asarray(np.maximum(sitk.GetArrayFromImage(distance), 0) * BOX_MM)


def between(axis_mm: NDArray[np.float64], low: float, high: float) -> slice:
    """The part of one of the box's axes from `low` to `high`."""
    return slice(int(np.searchsorted(axis_mm, low)), int(np.searchsorted(axis_mm, high, "right")))
