"""Headers in: every image, classic or Enhanced, becomes frames with one flat set of attributes."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.datadict import add_private_dict_entry, tag_for_keyword
from pydicom.errors import InvalidDicomError
from pydicom.multival import MultiValue

from sctnode.config.errors import SctError

MR_IMAGE_CLASSES = (
    uid.MRImageStorage,
    uid.EnhancedMRImageStorage,
    uid.LegacyConvertedEnhancedMRImageStorage,
)
CT_IMAGE_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
IMAGE_CLASSES = MR_IMAGE_CLASSES + CT_IMAGE_CLASSES
_KEYWORDS = """
    SOPClassUID SOPInstanceUID StudyInstanceUID SeriesInstanceUID FrameOfReferenceUID
    PatientID PatientName PatientBirthDate PatientAge PatientPosition StudyDate
    SeriesNumber SeriesDescription ProtocolName AcquisitionNumber TemporalPositionIdentifier
    Rows Columns SamplesPerPixel PhotometricInterpretation RescaleSlope RescaleIntercept
    ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness SpacingBetweenSlices
    ImageType ComplexImageComponent AcquisitionContrast LossyImageCompression MRAcquisitionType
    ScanningSequence SequenceVariant SequenceName EchoPulseSequence EchoPlanarPulseSequence
    RepetitionTime EchoTime InversionTime FlipAngle DiffusionBValue AngioFlag ContrastBolusAgent
    SyntheticData
"""
# Enhanced MR renames some attributes. They are kept under their classic names.
_RENAMED = {
    "FrameType": "ImageType",
    "EffectiveEchoTime": "EchoTime",
    "InversionTimes": "InversionTime",
    "PulseSequenceName": "SequenceName",
    "TemporalPositionIndex": "TemporalPositionIdentifier",
    "ContrastBolusAgentAdministered": "ContrastBolusAgent",
}
_NAMES = {tag_for_keyword(k): _RENAMED.get(k, k) for k in (*_KEYWORDS.split(), *_RENAMED)}
_PRIVATE = {
    "SiemensImageType": (0x0021, 0x75, "SIEMENS MR SDI 02"),
    "PhilipsTechnique": (0x2001, 0x20, "Philips Imaging DD 001"),
}
# In implicit VR, pydicom leaves private elements as bytes unless it knows them.
add_private_dict_entry("SIEMENS MR SDI 02", 0x002110FE, "SQ", "Frame Information")
add_private_dict_entry("SIEMENS MR SDI 02", 0x00211075, "CS", "Image Type", "1-n")
# Only these functional groups describe the frame itself; others describe images it refers to.
_FUNCTIONAL_GROUPS = """
    PixelMeasuresSequence PlanePositionSequence PlaneOrientationSequence FrameContentSequence
    PixelValueTransformationSequence MRImageFrameTypeSequence MREchoSequence MRModifierSequence
    MRTimingAndRelatedParametersSequence MRDiffusionSequence ContrastBolusUsageSequence
    UnassignedSharedConvertedAttributesSequence UnassignedPerFrameConvertedAttributesSequence
"""
_GROUP_TAGS = {tag_for_keyword(keyword) for keyword in _FUNCTIONAL_GROUPS.split()}


@dataclass(frozen=True)
class Frame:
    """One 2D image, or an object that is no MR or CT image. Attributes go by DICOM keyword."""

    path: Path
    index: int
    attributes: dict[str, tuple[str, ...]]

    def values(self, keyword: str) -> tuple[str, ...]:
        return self.attributes.get(keyword, ())

    def text(self, keyword: str) -> str:
        return "\\".join(self.values(keyword))

    def numbers(self, keyword: str) -> tuple[float, ...]:
        try:
            numbers = tuple(map(float, self.values(keyword)))
        except ValueError:
            return ()
        return numbers if all(map(math.isfinite, numbers)) else ()

    def number(self, keyword: str) -> float:
        """The first value, or 0 where there is none."""
        return next(iter(self.numbers(keyword)), 0.0)


@dataclass(frozen=True)
class Headers:
    frames: list[Frame]
    damaged: list[Path]  # DICOM files whose header cannot be read
    not_dicom: int


def read_headers(paths: Iterable[Path]) -> Headers:
    """Read files, and all files below folders, whatever their names."""
    frames, damaged, not_dicom = [], [], 0
    for path in dict.fromkeys(file for root in paths for file in _files(root)):
        with path.open("rb") as file:
            try:
                frames += _frames(path, pydicom.dcmread(file, stop_before_pixels=True))
            except InvalidDicomError:
                not_dicom += 1
            except Exception:  # a parser meets damage with any kind of error
                damaged.append(path)
    return Headers(frames, damaged, not_dicom)


def _files(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise SctError(f"cannot read {error.filename}: {error.strerror}")

    if root.is_file():
        yield root
        return
    for folder, _, names in sorted(os.walk(root, onerror=refuse)):
        yield from (path for name in sorted(names) if (path := Path(folder, name)).is_file())


def _frames(path: Path, dataset: pydicom.Dataset) -> list[Frame]:
    if dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
        return []
    common = _attributes(dataset)
    common["TransferSyntaxUID"] = _as_text(dataset.file_meta.TransferSyntaxUID)
    if "SeriesInstanceUID" not in common or "SOPClassUID" not in common:
        raise EOFError
    if dataset.SOPClassUID not in IMAGE_CLASSES:
        return [Frame(path, 0, common)]
    if "Rows" not in common:
        raise EOFError
    if dataset.SOPClassUID in (uid.MRImageStorage, uid.CTImageStorage):
        return [Frame(path, 0, common)]
    for shared in dataset.get("SharedFunctionalGroupsSequence", ()):
        common |= _group_attributes(shared)
    per_frame = dataset.PerFrameFunctionalGroupsSequence
    if len(per_frame) != dataset.NumberOfFrames:
        raise EOFError
    return [Frame(path, i, common | _group_attributes(item)) for i, item in enumerate(per_frame)]


def _group_attributes(groups: pydicom.Dataset) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for group in groups:
        if group.VR == "SQ" and group.value:
            read = _attributes if group.tag in _GROUP_TAGS else _private_attributes
            found |= read(group.value[0])
    return found


def _attributes(dataset: pydicom.Dataset) -> dict[str, tuple[str, ...]]:
    present = {int(tag) for tag in dataset.keys()}  # noqa: SIM118 (iterating would parse all)
    found = {name: _as_text(dataset[tag].value) for tag, name in _NAMES.items() if tag in present}
    return {name: values for name, values in found.items() if values} | _private_attributes(dataset)


def _private_attributes(dataset: pydicom.Dataset) -> dict[str, tuple[str, ...]]:
    found = {}
    for name, address in _PRIVATE.items():
        with suppress(KeyError):
            found[name] = _as_text(dataset.get_private_item(*address).value)
    return found


def _as_text(value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, MultiValue | list) else [value]
    texts = tuple("" if item is None else str(item).strip() for item in values)
    return texts if any(texts) else ()
