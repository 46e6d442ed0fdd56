"""From an MR image to HU, with whichever network a model file holds."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import SimpleITK as sitk

from sctnode.config.defaults import TILE_MEMORY_MB
from sctnode.conversion.network.loaded_model import LoadedModel
from sctnode.conversion.network.model_file import SHIPPED_MODEL
from sctnode.imaging import grid
from sctnode.imaging.head import slab_axis
from sctnode.imaging.intensity import AIR_HU
from sctnode.imaging.masks import clean_air
from sctnode.imaging.network_input import blank_voxels, network_input


class Prediction(NamedTuple):
    """The network's results, all on one grid. The last three are made only on request."""

    hu: sitk.Image
    uncertainty_hu: sitk.Image | None = None  # the absolute error to expect
    skull_gap: sitk.Image | None = None  # the probability that the skull is missing here
    implant: sitk.Image | None = None  # the probability that metal disturbs the MR here


class Generator(LoadedModel):
    """A loaded model that converts images, and not only arrays."""

    def generate(self, mr: sitk.Image, uncertainty: bool = False) -> Prediction:
        """Make a synthetic CT on a grid around the head: axial, or in a slab's own plane.

        Parameters
        ----------
        mr
            A standard image, as `standard_image` returns it.
        uncertainty
            Whether to add the uncertainty and, if the model has them, the marks of surgery.
        """
        thin = slab_axis(mr)
        fine = network_input(mr, self._network.voxel_mm)
        slab_plane = None if thin is None else 2 - thin
        hu, *rest = self.convert(sitk.GetArrayFromImage(fine), slab_plane, uncertainty)
        hu = clean_air(hu)
        if thin is None:
            hu[blank_voxels(mr, fine)] = AIR_HU
        return Prediction(*(grid.image_like(voxels, fine) for voxels in (hu, *rest)))


def cached_generator(path: Path | str | None, tile_memory_mb: float = TILE_MEMORY_MB) -> Generator:
    """Load a model once, and again if its file has been written since."""
    path = Path(path or SHIPPED_MODEL).absolute()
    return _generator(path, path.exists() and path.stat().st_mtime_ns, tile_memory_mb)


@lru_cache(maxsize=2)
def _generator(path: Path, written_ns: int, tile_memory_mb: float) -> Generator:
    return Generator(path, tile_memory_mb=tile_memory_mb)
