"""The attributes that the node reads from a header, as text under one flat set of keywords."""

from functools import lru_cache
from typing import Any

from pydicom import Dataset
from pydicom.datadict import add_private_dict_entry, dictionary_VR, tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import Tag
from pydicom.values import convert_value

Attributes = dict[str, tuple[str, ...]]

_KEYWORDS = """
    SOPClassUID SOPInstanceUID StudyInstanceUID SeriesInstanceUID FrameOfReferenceUID
    PatientID PatientName PatientBirthDate PatientAge PatientPosition StudyDate
    Manufacturer StationName SeriesNumber SeriesDescription ProtocolName
    AcquisitionNumber TemporalPositionIdentifier SyntheticData LossyImageCompression
    Rows Columns NumberOfFrames SamplesPerPixel PhotometricInterpretation BitsAllocated BitsStored
    PixelRepresentation PixelPaddingValue RescaleSlope RescaleIntercept
    ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness SpacingBetweenSlices
    ImageType ComplexImageComponent AcquisitionContrast MRAcquisitionType
    ScanningSequence SequenceVariant SequenceName EchoPulseSequence EchoPlanarPulseSequence
    RepetitionTime EchoTime InversionTime InversionRecovery FlipAngle DiffusionBValue
    TimeOfFlightContrast PhaseContrast ContrastBolusAgent ContrastBolusVolume
    AngioFlag ScanOptions SpectrallySelectedSuppression SpectrallySelectedExcitation
    MagneticFieldStrength PixelBandwidth AcquisitionMatrix InPlanePhaseEncodingDirection
    MRAcquisitionFrequencyEncodingSteps VolumetricProperties BurnedInAnnotation
    PatientSex AccessionNumber StudyTime Modality ManufacturerModelName DeviceSerialNumber
    SeriesDate ImageComments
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
_NAMES = {int(Tag(k)): _RENAMED.get(k, k) for k in (*_KEYWORDS.split(), *_RENAMED)}
# Each private element gets a name of ours, and its VR, which implicit VR files leave out.
_PRIVATE = {
    ("SIEMENS MR SDI 02", 0x0021, 0x75): ("SiemensImageType", "CS"),
    ("GEMS_ACQU_01", 0x0019, 0x9C): ("VendorSequenceName", "LO"),
    ("GEMS_PARM_01", 0x0043, 0x2D): ("GeFilterMode", "SH"),
    ("GEMS_PARM_01", 0x0043, 0x2F): ("GeComponent", "SS"),
    ("Philips Imaging DD 001", 0x2001, 0x20): ("VendorSequenceName", "LO"),
    ("Philips MR Imaging DD 001", 0x2005, 0xA9): ("PhilipsGeometryCorrection", "CS"),
}
READ_KEYWORDS = frozenset(
    {*_NAMES.values(), *(name for name, _ in _PRIVATE.values()), "TransferSyntaxUID"}
)
_PRIVATE_GROUPS = {group for _, group, _ in _PRIVATE}
_PRIVATE_BLOCKS = range(0x10, 0x30)
READ_TAGS = [
    *_NAMES,
    *(group << 16 | block for group in _PRIVATE_GROUPS for block in _PRIVATE_BLOCKS),
    *(group << 16 | block << 8 | last for _, group, last in _PRIVATE for block in _PRIVATE_BLOCKS),
    int(Tag("SharedFunctionalGroupsSequence")),
    int(Tag("PerFrameFunctionalGroupsSequence")),
]
add_private_dict_entry("SIEMENS MR SDI 02", 0x002110FE, "SQ", "Frame Information")
# Only these functional groups describe the frame itself; others describe images it refers to.
_FUNCTIONAL_GROUPS = """
    PixelMeasuresSequence PlanePositionSequence PlaneOrientationSequence FrameContentSequence
    PixelValueTransformationSequence MRImageFrameTypeSequence MREchoSequence MRModifierSequence
    MRTimingAndRelatedParametersSequence MRDiffusionSequence ContrastBolusUsageSequence
    MRImagingModifierSequence MRFOVGeometrySequence
    UnassignedSharedConvertedAttributesSequence UnassignedPerFrameConvertedAttributesSequence
"""
_GROUP_TAGS = {tag_for_keyword(keyword) for keyword in _FUNCTIONAL_GROUPS.split()}


def read_attributes(dataset: Dataset, private_only: bool = False) -> Attributes:
    """Read the known attributes that have a value. One that cannot be parsed counts as absent."""
    character_set = dataset.original_character_set
    encodings = (character_set,) if isinstance(character_set, str) else tuple(character_set)
    elements = {int(tag): element for tag, element in dataset.items()}  # These are still unparsed.

    def text(tag: int, vr: str | None = None) -> tuple[str, ...]:
        element = elements[tag]
        if not isinstance(element, RawDataElement):
            return _as_text(element.value)
        vr = vr if element.VR in (None, "UN") else element.VR
        return _parse(tag, vr, element.value, element.is_little_endian, encodings)

    found = {} if private_only else {n: text(tag) for tag, n in _NAMES.items() if tag in elements}
    for group in _PRIVATE_GROUPS:
        for block in _PRIVATE_BLOCKS:
            creator_tag = group << 16 | block
            if creator_tag not in elements:
                continue
            creator = "".join(text(creator_tag, "LO"))
            for (known, known_group, element), (name, vr) in _PRIVATE.items():
                tag = group << 16 | block << 8 | element
                if (known, known_group) == (creator, group) and tag in elements:
                    found[name] = text(tag, vr)
    return {name: values for name, values in found.items() if values}


def read_functional_groups(groups: Dataset) -> Attributes:
    found: Attributes = {}
    for group in groups:
        if group.VR == "SQ" and group.value:
            found |= read_attributes(group.value[0], private_only=group.tag not in _GROUP_TAGS)
    return found


@lru_cache(maxsize=4096)  # Most values are the same in every slice, and parsing them is slow.
def _parse(
    tag: int, vr: str | None, value: bytes | None, little_endian: bool, encodings: tuple[str, ...]
) -> tuple[str, ...]:
    if not value:
        return ()
    try:
        vr = vr or dictionary_VR(tag).split()[-1]
        raw = RawDataElement(Tag(tag), vr, len(value), value, 0, False, little_endian)
        return _as_text(convert_value(vr, raw, list(encodings)))
    except Exception:  # The parser can raise any kind of error on damaged bytes.
        return ()


def _as_text(value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, MultiValue | list) else [value]
    texts = tuple("" if item is None else str(item).strip() for item in values)
    return texts if any(texts) else ()
