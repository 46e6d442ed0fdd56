"""Reading headers. Every image, classic or Enhanced, becomes frames with flat attributes."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydicom import uid
from pydicom.errors import InvalidDicomError

from sctnode.config.errors import SctError
from sctnode.dicom_io.processes import in_processes
from sctnode.dicom_io.reading.attributes import (
    READ_KEYWORDS,
    READ_TAGS,
    Attributes,
    read_attributes,
    read_functional_groups,
)
from sctnode.dicom_io.reading.files import list_files, read_header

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
MAX_FILES = 200_000
MANY_FILES = 1000  # From this number on, it pays to start more processes.


@dataclass(frozen=True)
class Frame:
    """One 2D image, or an object that is no MR or CT image. Attributes go by DICOM keyword."""

    path: Path
    index: int
    attributes: Attributes
    pixel_offset: int = 0

    def values(self, keyword: str) -> tuple[str, ...]:
        """The attribute's values as text. A keyword that is never read raises a KeyError."""
        if keyword not in READ_KEYWORDS:
            raise KeyError(f"{keyword} is not among the attributes that are read")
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
    damaged: list[Path]  # These are DICOM files whose header cannot be read.
    not_dicom: int


def read_headers(paths: Iterable[Path]) -> Headers:
    """Read files, and all files below folders, whatever their names."""
    found = (file for root in paths for file in list_files(root))
    files = list(dict.fromkeys(itertools.islice(found, MAX_FILES + 1)))
    if len(files) > MAX_FILES:
        raise SctError(f"there are over {MAX_FILES:,} files; name one study's folder")
    results = list((in_processes if len(files) >= MANY_FILES else map)(_try_frames, files))
    return Headers(
        frames=[frame for frames in results for frame in frames or ()],
        damaged=[path for path, frames in zip(files, results, strict=True) if frames is None],
        not_dicom=results.count([]),
    )


def _try_frames(path: Path) -> list[Frame] | None:
    """The file's frames: an empty list if it is not DICOM, and None if it cannot be read."""
    try:
        return _frames(path)
    except InvalidDicomError:
        return []
    except Exception:  # The parser can raise any kind of error. The file is listed as damaged.
        return None


def _frames(path: Path) -> list[Frame]:
    dataset, transfer_syntax, pixel_offset = read_header(path, only=READ_TAGS)
    common = read_attributes(dataset) | {"TransferSyntaxUID": (str(transfer_syntax),)}
    whole = Frame(path, 0, common, pixel_offset)
    (sop_class,) = whole.values("SOPClassUID")
    if "SOPInstanceUID" not in common and sop_class != uid.MediaStorageDirectoryStorage:
        raise EOFError
    if sop_class not in IMAGE_CLASSES:
        return [whole]
    if "SeriesInstanceUID" not in common or "Rows" not in common:
        raise EOFError
    if sop_class in (uid.MRImageStorage, uid.CTImageStorage):
        return [whole]
    for shared in dataset.get("SharedFunctionalGroupsSequence", ()):
        common |= read_functional_groups(shared)
    per_frame = dataset.PerFrameFunctionalGroupsSequence
    if not 0 < len(per_frame) == whole.number("NumberOfFrames"):
        raise EOFError
    return [
        Frame(path, index, common | read_functional_groups(groups), pixel_offset)
        for index, groups in enumerate(per_frame)
    ]
