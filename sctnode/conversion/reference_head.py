"""The reference head, by which a node notices that an upgrade or a new device has changed its CTs.

An approval stores a simulated MR with the CT that the commissioned software made from it. Because
it holds both, the check does not depend on how a later release simulates a head.
"""

import base64
import zlib
from importlib.metadata import version
from typing import NamedTuple, Self

import numpy as np
import SimpleITK as sitk
from pydantic import BaseModel

from sctnode.config.errors import SctError
from sctnode.config.names import Method
from sctnode.conversion.methods import Methods
from sctnode.dicom_io.volumes import require_sane_size
from sctnode.imaging import grid
from sctnode.imaging.difference import mean_absolute_error
from sctnode.imaging.head import standard_image
from sctnode.imaging.intensity import AIR_HU, BODY_ABOVE_HU, SKIN_HU
from sctnode.imaging.rays import cranium_centre_mm
from sctnode.physics import beams
from sctnode.physics.calibration import CONSENSUS_HEAD
from sctnode.physics.tracing import Medium, along

VOXEL_MM = 2
GREY_LEVELS = 100  # Coarse grey levels keep the stored MR small.
MAX_DIFFERENCE_HU = 3.0
MAX_DEPTH_DIFFERENCE_MM = 0.5


class PackedImage(BaseModel):
    """An image in JSON. `voxels` is base64 of zlib of little-endian int16, with x fastest."""

    size: tuple[int, int, int]
    spacing_mm: tuple[float, float, float]
    origin_mm: tuple[float, float, float]
    direction: tuple[float, ...]
    voxels: str

    @classmethod
    def of(cls, image: sitk.Image) -> Self:
        voxels = np.rint(sitk.GetArrayViewFromImage(image)).astype("<i2")
        return cls(
            size=image.GetSize(),
            spacing_mm=image.GetSpacing(),
            origin_mm=image.GetOrigin(),
            direction=image.GetDirection(),
            voxels=base64.b64encode(zlib.compress(voxels.tobytes())).decode(),
        )

    def unpack(self) -> sitk.Image:
        require_sane_size(self.size, self.spacing_mm)
        try:
            packed = base64.b64decode(self.voxels)
            content = zlib.decompressobj().decompress(packed, 2 * int(np.prod(self.size)))
            voxels = np.frombuffer(content, "<i2").reshape(self.size[::-1])
            image = sitk.GetImageFromArray(voxels.astype(np.float32))
            image.SetSpacing(self.spacing_mm)
            image.SetOrigin(self.origin_mm)
            image.SetDirection(self.direction)
        except (ValueError, RuntimeError, zlib.error) as error:
            raise SctError(f"the stored image is damaged: {error!s:.100}") from error
        return image


class Drift(NamedTuple):
    """How far today's CT of the reference head is from the stored one."""

    difference_hu: float  # The mean absolute difference in the body.
    depth_mm: float  # The largest in water-equivalent depth from any direction to the centre.

    @property
    def is_tolerable(self) -> bool:
        return self.difference_hu <= MAX_DIFFERENCE_HU and self.depth_mm <= MAX_DEPTH_DIFFERENCE_MM

    @property
    def description(self) -> str:
        return (
            f"{self.difference_hu:.1f} HU (limit {MAX_DIFFERENCE_HU:g}) and {self.depth_mm:.2f} mm "
            f"of water-equivalent depth (limit {MAX_DEPTH_DIFFERENCE_MM:g})"
        )


class ReferenceHead(BaseModel):
    """A simulated MR, its CT on the same grid, and the software and device that made that CT."""

    made_with: str
    method: Method
    mr: PackedImage
    ct: PackedImage

    @classmethod
    def record(cls, simulated_mr: sitk.Image, methods: Methods, method: Method) -> Self:
        """Convert a simulated head. It must never be a patient's, as the result is stored."""
        coarse = grid.bin_voxels(sitk.Cast(simulated_mr, sitk.sitkFloat32), VOXEL_MM)
        mr = PackedImage.of(sitk.RescaleIntensity(coarse, 0, GREY_LEVELS))
        ct = PackedImage.of(_convert(mr.unpack(), methods, method))
        return cls(made_with=describe_runtime(methods), method=method, mr=mr, ct=ct)

    def measure_drift(self, methods: Methods) -> Drift:
        """Convert the head again, and compare the result with the stored CT."""
        stored, today = (
            self.ct.unpack(),
            sitk.Round(_convert(self.mr.unpack(), methods, self.method)),
        )
        if stored.GetSize() != today.GetSize():
            raise SctError("the stored image is damaged: its MR and CT differ in size")
        stored_hu, today_hu = map(sitk.GetArrayViewFromImage, (stored, today))
        rays = beams.every_direction(cranium_centre_mm(stored, SKIN_HU))
        before_mm, after_mm = (
            along(Medium.of_ct(ct, CONSENSUS_HEAD), rays) for ct in (stored, today)
        )
        return Drift(
            mean_absolute_error(stored_hu, today_hu, BODY_ABOVE_HU),
            float(np.abs(after_mm - before_mm).max()),
        )


def describe_runtime(methods: Methods) -> str:
    """Name the software and the device that convert at present."""
    device = getattr(methods.chosen, "hardware", "cpu")  # The look-up method uses no other.
    return f"sctnode {version('sctnode')} on {device}"


def _convert(mr: sitk.Image, methods: Methods, method: Method) -> sitk.Image:
    convert = methods.by_lookup if method == "lookup" else methods.by_network
    return grid.resample(convert(standard_image(mr)).ct, mr, outside=AIR_HU)
