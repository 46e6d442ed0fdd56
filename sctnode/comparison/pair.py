"""A real CT and a synthetic one on one grid, with the part in which they can be compared."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from sctnode.config.errors import SctError
from sctnode.imaging import grid
from sctnode.imaging.head import slab_axis
from sctnode.imaging.intensity import AIR_HU, BODY_ABOVE_HU, POOL_MM, SKIN_HU
from sctnode.imaging.outline import OUTLINE_VOXEL_MM, patient_mask
from sctnode.imaging.rays import cranium_centre_mm
from sctnode.imaging.registration import register_cts
from sctnode.imaging.slabs import for_slabs, map_voxels, slabs_of

AIR_MARGIN_MM = 15
MATTER_ABOVE_HU = -990
BEYOND_SCAN_HU = AIR_HU - 0.0001  # It counts as air, and still shows where a scan ends.
WHOLE_SLICE_SHARE = 0.8
NECK_SHARE = 0.15  # A neck's cross-section is more than this share of the head's.
NO_OVERLAP = "the two images do not overlap; let them be registered"


@dataclass(frozen=True)
class Pair:
    """Two CTs on the real one's voxel grid, which is cropped or extended to what they show.

    Parameters
    ----------
    ct
        The real CT without its couch, headrest and mask, which no MR can show. Those parts of
        them that the synthetic CT has too are kept.
    sct
        The synthetic CT with everything in it, as the planning system sees it. Only what lies
        below the end of either scan is replaced by air.
    ct_with_devices
        The real CT as it was scanned.
    patient
        1 inside the patient of the real CT.
    scanned
        1 where both CTs have data.
    ct_to_sct
        The rigid transform from points of the real CT to points of the synthetic one.
    centre_mm
        The centre of the cranium in the real CT.
    slab_axis
        The index axis (x, y, z) across the real CT if it is only a slice or a slab, or else None.
    """

    ct: sitk.Image
    sct: sitk.Image
    ct_with_devices: sitk.Image
    patient: sitk.Image
    scanned: sitk.Image
    ct_to_sct: sitk.Transform
    centre_mm: NDArray[np.float64]
    slab_axis: int | None

    @property
    def compared(self) -> sitk.Image:
        """1 at the voxels of the patient for which both CTs have data."""
        return map_voxels(np.bitwise_and, self.patient, self.scanned)

    @property
    def registration(self) -> dict[str, NDArray[np.float64]]:
        """How far the registration has moved the cranium, and turned it about x, y and z."""
        return {
            "shift_mm": self.ct_to_sct.TransformPoint(self.centre_mm.tolist()) - self.centre_mm,
            "rotation_deg": np.degrees(self.ct_to_sct.GetParameters()[:3]),
        }


def in_hu(image: sitk.Image, name: str, reaching_hu: float = BODY_ABOVE_HU) -> sitk.Image:
    """Return a CT as float32 in patient orientation, or refuse one whose values are not HU."""
    as_float: sitk.Image = sitk.Cast(_checked_ct(image, name, reaching_hu), sitk.sitkFloat32)
    return as_float


def _checked_ct(image: sitk.Image, name: str, reaching_hu: float = BODY_ABOVE_HU) -> sitk.Image:
    """Scanners fill their corners with values far below air. These are raised in place."""
    extremes = for_slabs(lambda hu: (hu.min(), hu.max()), image)
    lowest, highest = np.min(extremes), np.max(extremes)  # Both are NaN if any voxel is.
    if not (lowest < -800 and reaching_hu < highest < np.inf):
        raise SctError(f"{name} runs from {lowest:g} to {highest:g}; expected air and bone in HU")
    image = grid.in_patient_order(image)
    for slab in slabs_of(image) if lowest < AIR_HU else ():
        floored = np.maximum(sitk.GetArrayViewFromImage(image)[slab], AIR_HU)
        image[:, :, slab] = sitk.GetImageFromArray(floored)
    return image


def align(ct: sitk.Image, sct: sitk.Image, register: bool = True) -> Pair:
    """Bring a synthetic CT onto the grid of the real one.

    Parameters
    ----------
    ct, sct
        The real and the synthetic CT, in HU. Values below air may be raised to air in place.
    register
        Whether to register them rigidly by their crania. A slice or a slab is never registered.
    """
    # A planning CT can take hundreds of megabytes, so each image is dropped as early as it can be.
    ct = _checked_ct(ct, "the CT")
    sct = _checked_ct(sct, "the synthetic CT")
    thin_axis = slab_axis(ct)
    coarse, coarse_sct = (grid.bin_voxels(image, OUTLINE_VOXEL_MM) for image in (ct, sct))
    patient, sct_patient = patient_mask(coarse), patient_mask(coarse_sct)
    sct_alone = _alone(coarse_sct, sct_patient) if register and thin_axis is None else None
    ct_to_sct, centre_mm = _locate(coarse, patient, sct, sct_alone)
    patient_mm = grid.points_mm(patient, _corner_indices(patient))
    shown_mm = np.vstack([patient_mm, _points_of_matter(coarse_sct, ct_to_sct)])
    del coarse, coarse_sct, sct_alone

    common = _grid_for(ct, grid.indices_xyz(ct, shown_mm), thin_axis)
    with_devices = grid.resample_mask(ct, common, outside=AIR_HU)
    scanned = grid.field_of_view(ct, common)
    patient = map_voxels(np.bitwise_and, grid.resample_mask(patient, common), scanned)
    real_end = common.TransformPhysicalPointToIndex(ct.GetOrigin())[2]
    del ct
    sct = sitk.Resample(sct, common, ct_to_sct, sitk.sitkLinear, BEYOND_SCAN_HU, sitk.sitkFloat32)
    scanned = map_voxels(lambda known, hu: known & (hu >= AIR_HU), scanned, sct)
    moved = grid.resample_mask(sct_patient, grid.binned_grid(common, OUTLINE_VOXEL_MM), ct_to_sct)
    sct_patient = grid.resample_mask(moved, common)

    areas = _body_areas(with_devices, patient), _body_areas(sct, sct_patient)
    lowest_slice = max(_lowest_whole_slice(*areas, common.GetSpacing()[2]), real_end)
    if lowest_slice:
        scanned[:, :, :lowest_slice] = 0
        sct[:, :, :lowest_slice] = AIR_HU
    if not any(for_slabs(lambda inside, known: (inside & known).any(), patient, scanned)):
        raise SctError(NO_OVERLAP)
    real = map_voxels(_without_devices, with_devices, patient, sct, sct_patient)
    return Pair(real, sct, with_devices, patient, scanned, ct_to_sct, centre_mm, thin_axis)


def _without_devices(
    hu: NDArray[Any], in_patient: NDArray[Any], sct_hu: NDArray[Any], in_sct_patient: NDArray[Any]
) -> NDArray[np.float32]:
    """Apart from both patients, the real CT keeps as much as the synthetic one has too."""
    kept_hu = np.where(in_sct_patient, AIR_HU, np.minimum(hu, sct_hu))
    return np.where(in_patient, hu, kept_hu).astype(np.float32, copy=False)


def _alone(ct: sitk.Image, patient: sitk.Image) -> sitk.Image:
    return map_voxels(lambda hu, inside: np.where(inside, hu, AIR_HU).astype("f4"), ct, patient)


def _locate(
    ct: sitk.Image, patient: sitk.Image, sct: sitk.Image, sct_alone: sitk.Image | None
) -> tuple[sitk.Transform, NDArray[np.float64]]:
    """Return the transform to the synthetic CT, and the centre of the real cranium.

    The two are registered if the synthetic patient is given alone, without what lies around.
    """
    around_patient = _grid_for(ct, _corner_indices(patient), slab_axis(ct))
    alone = grid.resample_mask(_alone(ct, patient), around_patient, outside=AIR_HU)
    ct_to_sct = sitk.Euler3DTransform() if sct_alone is None else register_cts(alone, sct_alone)
    # This comes before any grid is made that spans both, which could be huge.
    overlap = grid.field_of_view(sct, around_patient, ct_to_sct)
    if not sitk.GetArrayViewFromImage(overlap).any():
        raise SctError(NO_OVERLAP)
    return ct_to_sct, cranium_centre_mm(alone, SKIN_HU)


def _corner_indices(mask: sitk.Image) -> NDArray[np.intp]:
    return np.transpose(grid.spans(sitk.GetArrayViewFromImage(mask)))


def _points_of_matter(sct: sitk.Image, ct_to_sct: sitk.Transform) -> NDArray[np.float64]:
    """Where the synthetic CT has anything but air, in the real CT's coordinates."""
    coarse = sitk.TransformGeometry(grid.bin_voxels(sct, POOL_MM), ct_to_sct)
    matter = np.argwhere(sitk.GetArrayViewFromImage(coarse) > MATTER_ABOVE_HU)
    return grid.points_mm(coarse, matter[:, ::-1])


def _grid_for(ct: sitk.Image, indices: NDArray[np.generic], thin_axis: int | None) -> sitk.Image:
    """An empty image on the real CT's lattice that holds these indices, with air around them."""
    margin = np.ceil(AIR_MARGIN_MM / np.array(ct.GetSpacing()))
    first, last = indices.min(axis=0) - margin, indices.max(axis=0) + margin
    first[2] = max(first[2], -2)  # Nothing below the real CT is compared.
    if thin_axis is not None:
        first[thin_axis], last[thin_axis] = 0, ct.GetSize()[thin_axis] - 1
    corners_mm = grid.points_mm(ct, [first, last])
    return grid.grid_around(corners_mm, ct.GetOrigin(), ct.GetSpacing(), ct.GetDirection())


def _body_areas(ct: sitk.Image, patient: sitk.Image) -> NDArray[np.intp]:
    """Count the voxels of the body in each slice."""

    def areas(hu: NDArray[Any], inside: NDArray[Any]) -> list[int]:
        return [int(np.count_nonzero(body)) for body in (hu > BODY_ABOVE_HU) & inside.view(bool)]

    return np.concatenate(for_slabs(areas, ct, patient))


def _lowest_whole_slice(real: NDArray[Any], synthetic: NDArray[Any], slice_mm: float) -> int:
    """Either scan may end in the neck, and at an angle. The air below that end is no error."""
    smaller, larger = np.minimum(real, synthetic), np.maximum(real, synthetic)
    whole = np.flatnonzero(smaller > WHOLE_SLICE_SHARE * larger)
    lowest_shared = np.argmax(smaller > 0)
    is_cut = (
        whole.size
        and whole[0] > np.argmax(larger > 0)
        and larger[lowest_shared] > NECK_SHARE * larger.max()
    )
    return int(whole[0] + 3 / slice_mm) if is_cut else 0
