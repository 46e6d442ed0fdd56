"""Synthetic CT from head MR. Research software, not a medical device."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import SimpleITK as sitk

__all__ = ["synthesize"]


def synthesize(mr: "sitk.Image") -> "sitk.Image":
    """Return HU as float32 on the MR's own grid, with no checks of the scan or the result.

    The MR is a 3D image in patient coordinates, of any orientation, spacing and intensity
    scale. It may be one voxel thick. The first call loads the model.
    """
    from sctnode.conversion import generator, grid  # torch takes a second to import

    return grid.resample(generator.shipped_generator().generate(mr), mr, outside=grid.AIR_HU)
