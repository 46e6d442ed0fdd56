"""The objects that can go with a CT. docs/dicom-output.md describes each."""

import io
from collections.abc import Sequence
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.tag import Tag

from sctnode.dicom_io.rt.structures import Structure
from sctnode.dicom_io.writing.ct_header import copy_patient_and_study
from sctnode.dicom_io.writing.series import decimals, derived_uid

STOPPING_POWER = codes.DCM.RelativeLinearStoppingPower
EXPECTED_ERROR = Code("UNCERTAINTY", "99SCTNODE", "Expected absolute error of the CT number")
SPR_STEP = 1e-4
_DRAFT_UID = derived_uid("replaced by one from the content")
_CONTOUR_DATA = Tag("ContourData")
_BY_THE_CLOCK = (
    "InstanceCreationDate InstanceCreationTime DateOfSecondaryCapture TimeOfSecondaryCapture"
)
_COLOURS = {"EXTERNAL": [0, 200, 0], "FIXATION": [255, 160, 0], "AVOIDANCE": [255, 0, 0]}
SHORT_TEXT_LENGTH = 1024


def value_mapping(ct: Sequence[Dataset], hu: Sequence[float], spr: Sequence[float]) -> Dataset:
    """The curve as straight lines, each over the whole CT numbers from one point to the next."""
    mapping = _new_object(ct[0], uid.RealWorldValueMappingStorage, "RWV")
    item = Dataset()
    item.ReferencedImageSequence = _references(ct)
    item.RealWorldValueMappingSequence = []
    for (low, low_spr), (high, high_spr) in pairwise(zip(hu, spr, strict=True)):
        first, last = (
            int(np.ceil(low)),
            int(np.floor(high) if high == hu[-1] else np.ceil(high) - 1),
        )
        slope = (high_spr - low_spr) / (high - low)
        if first <= last:
            # They are floats, because without pixels implicit VR could not mark integers as signed.
            stored = float(first), float(last)
            line = _mapping("SPR", STOPPING_POWER, stored, slope, low_spr - slope * low)
            item.RealWorldValueMappingSequence.append(line)
    mapping.ReferencedImageRealWorldValueMappingSequence = [item]
    mapping.ReferencedSeriesSequence = [series := Dataset()]
    series.SeriesInstanceUID, series.ReferencedInstanceSequence = (
        ct[0].SeriesInstanceUID,
        _references(ct),
    )
    mapping.ContentLabel, mapping.ContentDescription = "SPR", STOPPING_POWER.meaning
    mapping.ContentCreatorName = None
    return mapping


def parametric_map(ct: Sequence[Dataset], values: NDArray[Any], quantity: Code) -> Dataset:
    """Stopping power or uncertainty, as [slice, row, column] in the order of the CT's slices."""
    is_ratio = quantity == STOPPING_POWER
    label, step, window = ("SPR", SPR_STEP, 2) if is_ratio else ("UNCERTAINTY", 1, 400)
    return hd.pm.ParametricMap(
        ct,
        np.rint(values / step).clip(0, 2**16 - 1).astype(np.uint16),
        contains_recognizable_visual_features=True,
        real_world_value_mappings=[_mapping(label, quantity, (0, 2**16 - 1), step, 0)],
        voi_lut_transformations=[hd.VOILUTTransformation(window / step / 2, window / step)],
        content_label=label,
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,
        **_draft(),
    )


def structure_set(
    ct: Sequence[Dataset], structures: Sequence[Structure], label: str, description: str = ""
) -> Dataset:
    """Structures that are drawn on this CT's slices. The texts must be ASCII."""
    dataset = _new_object(ct[0], uid.RTStructureSetStorage, "RTSTRUCT")
    dataset.StructureSetLabel, dataset.OperatorsName = label, None
    if description:
        dataset.StructureSetDescription = description[:SHORT_TEXT_LENGTH]
    dataset.StructureSetDate = dataset.StructureSetTime = None
    reference = ct[0].FrameOfReferenceUID
    series = _item(SeriesInstanceUID=ct[0].SeriesInstanceUID, ContourImageSequence=_references(ct))
    study = _item(
        ReferencedSOPClassUID="1.2.840.10008.3.1.2.3.1",  # Planning systems put this class here.
        ReferencedSOPInstanceUID=ct[0].StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    frame = _item(FrameOfReferenceUID=reference, RTReferencedStudySequence=[study])
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    levels_mm = np.array([float(image.ImagePositionPatient[2]) for image in ct])
    rois, contours, observations = [], [], []
    for number, structure in enumerate(structures, start=1):
        rois.append(
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=reference,
                ROIName=structure.name,
                ROIDescription=structure.description[:SHORT_TEXT_LENGTH],
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        slices = [ct[np.abs(levels_mm - points[0, 2]).argmin()] for points in structure.contours]
        contours.append(_item(ReferencedROINumber=number, ROIDisplayColor=_COLOURS[structure.kind]))
        if structure.contours:
            contours[-1].ContourSequence = list(map(_contour, structure.contours, slices))
        observations.append(_observation(number, structure))
    dataset.StructureSetROISequence, dataset.ROIContourSequence = rois, contours
    dataset.RTROIObservationsSequence = observations
    return dataset


def page(study: Dataset, rgb: NDArray[np.uint8], text: str) -> Dataset:
    """A Secondary Capture, which every PACS can show."""
    image = hd.sc.SCImage(
        rgb,
        "RGB",
        "PATIENT",
        study.StudyInstanceUID,
        patient_orientation=("L", "F"),
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,
        **{key: value for key, value in _draft().items() if key != "device_serial_number"},
    )
    image.ImageComments = text.encode("ascii", "replace").decode()
    image.BurnedInAnnotation = "YES"  # The page names the patient.
    return image


def save(dataset: Dataset, like: Dataset, description: str, number: int, path: Path) -> uid.UID:
    """Write it into the study of `like`, dated like it and with UIDs from its content."""
    copy_patient_and_study(dataset, like, "")
    if dataset.SOPClassUID not in (uid.ParametricMapStorage, uid.RTStructureSetStorage):
        del dataset.FrameOfReferenceUID, dataset.PositionReferenceIndicator
    if dataset.SOPClassUID == uid.RTStructureSetStorage:
        del dataset.ContentDate, dataset.ContentTime
    else:  # The others require a date, even if the study has none.
        dataset.ContentDate = dataset.ContentDate or "19000101"
        dataset.ContentTime = dataset.ContentTime or "000000"
    del dataset.PatientPosition
    if dataset.Modality != "RTSTRUCT":
        dataset.BodyPartExamined = "HEAD"
    for keyword in _BY_THE_CLOCK.split():
        dataset.pop(keyword, None)
    for equipment in dataset.get("ContributingEquipmentSequence", ()):
        equipment.pop("ContributionDateTime", None)
    for item in (
        *dataset.get("DimensionOrganizationSequence", ()),
        *dataset.get("DimensionIndexSequence", ()),
    ):
        item.DimensionOrganizationUID = derived_uid("dimensions", like.SeriesInstanceUID)
    dataset.SeriesDescription, dataset.SeriesNumber = description, number

    dataset.save_as(draft := io.BytesIO(), enforce_file_format=True)
    dataset.SeriesInstanceUID = series_uid = derived_uid(draft.getvalue())
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID = derived_uid(series_uid)
    dataset.save_as(path, enforce_file_format=True)
    return series_uid


def _draft() -> dict[str, Any]:
    return {
        "series_instance_uid": _DRAFT_UID,
        "series_number": 1,
        "sop_instance_uid": _DRAFT_UID,
        "instance_number": 1,
        "manufacturer": "sctnode",
        "manufacturer_model_name": "sctnode",
        "software_versions": version("sctnode"),
        "device_serial_number": "none",
    }


def _new_object(ct: Dataset, sop_class: uid.UID, modality: str) -> Dataset:
    return hd.SOPClass(
        ct.StudyInstanceUID,
        sop_class_uid=sop_class,
        modality=modality,
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,
        **_draft(),
    )


def _mapping(
    label: str, quantity: Code, stored: tuple[float, float], slope: float, intercept: float
) -> hd.pm.RealWorldValueMapping:
    unit = codes.UCUM.Ratio if quantity == STOPPING_POWER else codes.UCUM.HounsfieldUnit
    return hd.pm.RealWorldValueMapping(
        label, quantity.meaning, unit, stored, slope, intercept, quantity_definition=quantity
    )


def _item(**attributes: object) -> Dataset:
    item = Dataset()
    item.update(attributes)  # type: ignore[arg-type]
    return item


def _references(images: Sequence[Dataset]) -> list[Dataset]:
    return [
        _item(
            ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID
        )
        for image in images
    ]


def _contour(points_mm: NDArray[np.float64], image: Dataset) -> Dataset:
    contour = _item(
        ContourImageSequence=_references([image]),
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points_mm),
    )
    # They are written as bytes, since pydicom would check each of some hundred thousand numbers.
    z = str(image.ImagePositionPatient[2])
    text = "\\".join(f"{x:.2f}\\{y:.2f}\\{z}" for x, y, _ in points_mm.tolist()).encode()
    text += b" " * (len(text) % 2)
    contour[_CONTOUR_DATA] = RawDataElement(_CONTOUR_DATA, "DS", len(text), text, 0, True, True)
    contour.set_original_encoding(True, True, "iso8859")
    return contour


def _observation(number: int, structure: Structure) -> Dataset:
    observation = _item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType=structure.kind,
        ROIInterpreter=None,
    )
    if structure.stopping_power is not None:
        override = decimals(structure.stopping_power)
        observation.ROIPhysicalPropertiesSequence = [
            _item(ROIPhysicalProperty="REL_STOP_RATIO", ROIPhysicalPropertyValue=override)
        ]
    return observation
