"""A patient's real CT, as the truth for their MR scans."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from sctnode.config.errors import SctError
from sctnode.conversion import grid
from sctnode.conversion.intensity import AIR_HU, BONE_ABOVE_HU
from sctnode.evaluation.body import body_mask
from sctnode.training.patients import Patient


@dataclass(frozen=True)
class TrueCt:
    ct: sitk.Image
    mask: sitk.Image  # where it shows the patient

    @classmethod
    def read(cls, patient: Patient) -> Self:
        if len(patient.cts) != 1 or len(patient.masks) > 1 or not patient.scans:
            raise SctError(
                f"found {len(patient.cts)} CT(s), {len(patient.scans)} MR scan(s) and "
                f"{len(patient.masks)} mask(s); expected one CT, some MR and at most one mask"
            )
        ct = sitk.Cast(sitk.DICOMOrient(patient.cts[0].read_image(), "LPS"), sitk.sitkFloat32)
        hu = sitk.GetArrayViewFromImage(ct)
        lowest, highest = hu.min(), hu.max()  # NaN if any voxel is
        if not (lowest < -800 and highest > BONE_ABOVE_HU):
            raise SctError(
                f"the CT runs from {lowest:g} to {highest:g}; expected air and bone in HU"
            )
        # Scanners fill their corners with values far below air.
        ct = grid.bin_voxels(sitk.Maximum(ct, AIR_HU), up_to_mm=1.1)
        if patient.masks:
            return cls(ct, patient.masks[0].read_image() > 0)
        body = body_mask(sitk.GetArrayViewFromImage(ct).squeeze())
        body = ndimage.binary_dilation(body, iterations=2).reshape(ct.GetSize()[::-1])
        return cls(ct, grid.image_like(body.astype(np.uint8), ct))

    def resampled(
        self, target: sitk.Image, mr: sitk.Image, mr_to_ct: sitk.Transform
    ) -> tuple[sitk.Image, NDArray[np.bool_]]:
        """The CT on a grid in the MR's space, and where both scans show the patient."""
        binned = grid.bin_voxels(self.ct, up_to_mm=min(target.GetSpacing()))
        ct = sitk.Resample(binned, target, mr_to_ct, sitk.sitkLinear, AIR_HU)
        mask = sitk.Resample(self.mask, target, mr_to_ct, sitk.sitkNearestNeighbor)
        return ct, sitk.GetArrayFromImage(mask * grid.field_of_view(mr, target)) > 0
