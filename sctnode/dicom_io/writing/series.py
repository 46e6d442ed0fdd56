"""Writing a volume as a DICOM series, with UIDs that are derived from its content."""

import hashlib
import io
import re
import uuid
from datetime import datetime
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset
from pydicom.dataelem import DataElement
from pydicom.uid import UID
from pydicom.valuerep import format_number_as_ds

from sctnode.dicom_io.processes import in_threads
from sctnode.dicom_io.writing.encoding import FileStart, encode, joined


def derived_uid(*content: bytes | memoryview | str) -> UID:
    """Make a UUID-based UID (PS3.5 B.2) that is the same for the same content, and for no other."""
    digest = hashlib.sha256()
    for part in content:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return UID(f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, digest.hexdigest()).int}")


def decimals(*numbers: float) -> list[str]:
    """Format decimal strings within DICOM's 16 characters. A whole number gets no point."""
    return [format_number_as_ds(round(float(n), 8) + 0.0).removesuffix(".0") for n in numbers]


def write_series(
    header: Dataset,
    image: sitk.Image,
    folder: Path,
    transfer_syntax: UID,
    created: datetime | None = None,
) -> UID:
    """Write a 16-bit image as one file for each slice, and return the series UID.

    Parameters
    ----------
    header
        The attributes that all slices share. Those of the pixels and the geometry are added to it.
    folder
        An existing folder.
    transfer_syntax
        Implicit or explicit VR little endian.
    created
        The slices' creation time. It is the one thing that has no part in the UIDs, so making the
        same series again never gives a destination a second copy.
    """
    voxels = sitk.GetArrayViewFromImage(image)
    _describe_pixels(header, image)
    series_uid = derived_uid(
        _encoded(header, pydicom.uid.ExplicitVRLittleEndian),
        repr((image.GetOrigin(), image.GetSize())),
        voxels.data,
    )
    header.SeriesInstanceUID = series_uid
    if created:
        offset = str(header.get("TimezoneOffsetFromUTC", ""))  # It governs all times in a header.
        is_valid = re.fullmatch(r"[+-][01]\d[0-5]\d", offset)
        created = created.astimezone(datetime.strptime(offset, "%z").tzinfo if is_valid else None)
        header.InstanceCreationDate = f"{created:%Y%m%d}"
        header.InstanceCreationTime = f"{created:%H%M%S}"
    # What the slices share is encoded only once, which makes writing several times as fast.
    whole = pydicom.dcmread(io.BytesIO(_encoded(header, transfer_syntax)))
    start, is_implicit_vr = FileStart(whole.file_meta), transfer_syntax.is_implicit_VR
    shared = encode(whole.elements(), is_implicit_vr)

    def write_slice(index: int) -> None:
        position_mm = np.round(image.TransformIndexToPhysicalPoint((0, 0, index)), 5)
        sop_uid = derived_uid(series_uid, str(index))
        own = (
            DataElement("SOPInstanceUID", "UI", sop_uid),
            DataElement("InstanceNumber", "IS", index + 1),
            DataElement("ImagePositionPatient", "DS", decimals(*position_mm)),
            DataElement("SliceLocation", "DS", decimals(position_mm @ image.GetDirection()[2::3])),
            DataElement("PixelData", "OW", voxels[index].tobytes()),
        )
        content = start.for_instance(sop_uid) + joined(shared | encode(own, is_implicit_vr))
        (folder / f"{header.Modality}{index + 1:04d}.dcm").write_bytes(content)

    in_threads(write_slice, range(image.GetDepth()), most=2)  # One encodes while the other writes.
    return series_uid


def _describe_pixels(header: Dataset, image: sitk.Image) -> None:
    between_columns, between_rows, between_slices = image.GetSpacing()
    # The count lets a reader tell part of a series from the whole.
    header.Columns, header.Rows, header.ImagesInAcquisition = image.GetSize()
    header.PixelSpacing = decimals(between_rows, between_columns)
    header.SliceThickness = decimals(between_slices)
    header.ImageOrientationPatient = decimals(*np.reshape(image.GetDirection(), (3, 3)).T[:2].flat)
    header.SamplesPerPixel = 1
    header.PhotometricInterpretation = "MONOCHROME2"
    header.BitsAllocated, header.BitsStored, header.HighBit = 16, 16, 15
    header.PixelRepresentation = {sitk.sitkUInt16: 0, sitk.sitkInt16: 1}[image.GetPixelID()]


def _encoded(header: Dataset, transfer_syntax: UID) -> bytes:
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = transfer_syntax
    header.file_meta.MediaStorageSOPInstanceUID = derived_uid("set for each slice")
    buffer = io.BytesIO()
    header.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
