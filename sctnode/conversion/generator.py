"""From an MR image to HU, with whichever network a model file holds."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.config.errors import SctError
from sctnode.config.settings import CtSettings
from sctnode.conversion import grid
from sctnode.conversion.hardware import best_device, has_fast_bfloat16, mixed_precision
from sctnode.conversion.head import largest_parts, network_input, slab_axis, standard_image
from sctnode.conversion.intensity import AIR_HU
from sctnode.conversion.model_file import SHIPPED_MODEL, load_model
from sctnode.conversion.planes import predict_planes
from sctnode.conversion.slice_network import SliceNet
from sctnode.conversion.tiles import predict_tiles, tiles_at_once
from sctnode.dicom_io.volumes import require_sane_size

SKIN_HU = -600
MEMORY_MB = CtSettings().tile_memory_mb


class Prediction(NamedTuple):
    hu: sitk.Image
    uncertainty_hu: sitk.Image | None = None  # the absolute error to expect


class Generator:
    """A loaded model, set up for the fastest arithmetic that this machine has."""

    def __init__(
        self,
        path: Path = SHIPPED_MODEL,
        device: torch.device | None = None,
        tile_memory_mb: float = MEMORY_MB,
    ) -> None:
        self.device = device or best_device()
        network, training, self.model_sha256 = load_model(path)
        self.sequences: list[str] = training["sequences"]
        self.dtype = torch.float32
        if isinstance(network, SliceNet):
            network.channels_last().fold_normalisation()
            self.dtype = torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32
        else:
            self._tiles_at_once = tiles_at_once(network, tile_memory_mb)
        self._network = network.to(self.device, self.dtype)

    def generate(self, mr: sitk.Image, uncertainty: bool = False) -> Prediction:
        """Images on a grid around the head: axial, or for a slab in its own plane."""
        require_sane_size(mr.GetSize(), mr.GetSpacing())
        mr = standard_image(mr)
        thin = slab_axis(mr)
        mr = network_input(mr, self._network.voxel_mm)
        volume = torch.from_numpy(sitk.GetArrayFromImage(mr)).to(self.device, self.dtype)
        with torch.inference_mode():
            if isinstance(self._network, SliceNet):
                slab_plane = None if thin is None else 2 - thin
                result = predict_planes(self._network, volume, slab_plane, uncertainty)
            elif thin is not None or uncertainty:
                raise SctError("a 3D model needs a whole head, and gives no uncertainty")
            else:
                with mixed_precision(self.device):
                    result = predict_tiles(self._network, volume, self._tiles_at_once)[None]
        hu, *rest = result.cpu().numpy()
        return Prediction(*(grid.image_like(voxels, mr) for voxels in (_clean_air(hu), *rest)))


def cached_generator(path: Path | str | None, tile_memory_mb: float = MEMORY_MB) -> Generator:
    """Loads a model once, and again if its file has been written since."""
    path = Path(path or SHIPPED_MODEL).absolute()
    return _generator(path, path.exists() and path.stat().st_mtime_ns, tile_memory_mb)


@lru_cache(maxsize=2)
def _generator(path: Path, written_ns: int, tile_memory_mb: float) -> Generator:
    return Generator(path, tile_memory_mb=tile_memory_mb)


def _clean_air(hu: NDArray[np.float32]) -> NDArray[np.float32]:
    """Turn ghosts and noise away from the body into exact air."""
    near_body = ndimage.maximum_filter(largest_parts(hu > SKIN_HU), 3)
    return np.where(near_body, np.maximum(hu, AIR_HU), np.float32(AIR_HU))
