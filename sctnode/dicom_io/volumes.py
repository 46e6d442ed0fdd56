"""Volumes outside DICOM (NIfTI, NRRD, MHA), and the size limits on any volume."""

import gzip
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import SimpleITK as sitk

from sctnode.config.errors import SctError

VOLUME_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")
MAX_VOXELS = 400_000_000
MAX_EXTENT_MM = 700


def is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES) and not path.is_dir()


def require_sane_size(size: Sequence[int], spacing_mm: Sequence[float], values: int = 1) -> None:
    """Refuse by the header, before any memory is allocated."""
    if len(size) != 3:
        raise SctError(f"the image has {len(size)} dimensions; expected 3")
    if values != 1:
        raise SctError("the image has several values a voxel; expected one")
    if not 0 < math.prod(size) <= MAX_VOXELS:
        raise SctError(f"the image has {math.prod(size):,} voxels; the limit is {MAX_VOXELS:,}")
    if (extent := max(n * mm for n, mm in zip(size, spacing_mm, strict=True))) > MAX_EXTENT_MM:
        raise SctError(f"the image spans {extent:.0f} mm; the limit is {MAX_EXTENT_MM} mm")


def read_volume(path: Path) -> sitk.Image:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        require_sane_size(reader.GetSize(), reader.GetSpacing(), reader.GetNumberOfComponents())
        if reader.HasMetaDataKey("sform_code"):
            _require_whole_nifti(path, reader)
        image: sitk.Image = reader.Execute()
    except (RuntimeError, EOFError, OSError, zlib.error) as error:
        raise SctError(f"{path.name} is truncated, damaged or not a volume") from error
    return image


def write_volume(image: sitk.Image, path: Path) -> None:
    try:
        sitk.WriteImage(image, path, useCompression=True)
    except RuntimeError as error:
        raise SctError(f"cannot write {path.name}; check its suffix and the free space") from error


def _require_whole_nifti(path: Path, header: sitk.ImageFileReader) -> None:
    """ITK makes up what a NIfTI file lacks: zeros for lost voxels, and an orientation."""
    if header.GetMetaData("sform_code") == header.GetMetaData("qform_code") == "0":
        raise SctError(f"{path.name} has no qform or sform, so left cannot be told from right")
    voxel_bytes = math.prod(header.GetSize()) * int(header.GetMetaData("bitpix")) // 8
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        file.seek(int(float(header.GetMetaData("vox_offset"))) + voxel_bytes - 1)
        if not file.read(2):  # one byte more than is left, so that gzip checks its sum
            raise EOFError
