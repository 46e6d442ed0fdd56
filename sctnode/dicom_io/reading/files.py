"""Finding DICOM files, and opening one in whichever encoding it has."""

import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_dataset, read_preamble

from sctnode.config.errors import SctError

MAX_INFLATED_BYTES = 2**30
_READ_WHOLE_BELOW_BYTES = 2**20
_LAST_BEFORE_PIXELS = 0x7FE00007
# Old archives hold bare data sets, with no preamble. These start with group 2 or 8.
_BARE_LITTLE_ENDIAN, _BARE_BIG_ENDIAN = (b"\x02\x00", b"\x08\x00"), b"\x00\x08"
_PLAIN = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian


class Header(NamedTuple):
    dataset: Dataset
    transfer_syntax: uid.UID
    pixel_offset: int  # This counts within the stream that `open_data_set` gives.


def list_files(root: Path) -> Iterator[Path]:
    """A file, or every file below a folder. A DICOMDIR stands for the folder that it is in."""

    def refuse(error: OSError) -> None:
        raise SctError(f"cannot read {error.filename}: {error.strerror}")

    if root.is_file():
        if root.name.upper() != "DICOMDIR":
            yield root
            return
        root = root.parent
    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # A link can lead in a circle.
            subfolders.clear()
            continue
        seen.add(real)
        subfolders.sort()
        yield from (path for name in sorted(names) if (path := Path(folder, name)).is_file())


@contextmanager
def open_data_set(source: Path | bytes) -> Iterator[tuple[BinaryIO, Dataset]]:
    """A stream at the data set's first element, and the file meta information before it."""
    if isinstance(source, Path) and source.stat().st_size < _READ_WHOLE_BELOW_BYTES:
        source = source.read_bytes()  # In a file, pydicom makes a system call for each element.
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        start = file.read(2)
        file.seek(0)
        read_preamble(file, force=start in (*_BARE_LITTLE_ENDIAN, _BARE_BIG_ENDIAN))
        meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
        if not meta.get("TransferSyntaxUID"):
            big = start == _BARE_BIG_ENDIAN
            meta.TransferSyntaxUID = uid.ExplicitVRBigEndian if big else uid.ImplicitVRLittleEndian
        if meta.TransferSyntaxUID != uid.DeflatedExplicitVRLittleEndian:
            yield file, meta
            return
        # pydicom would inflate without a limit, and a file can inflate a thousandfold.
        inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), MAX_INFLATED_BYTES)
        if len(inflated) == MAX_INFLATED_BYTES:
            raise SctError(f"the file inflates to over {MAX_INFLATED_BYTES:,} bytes")
        yield io.BytesIO(inflated), meta


@contextmanager
def reading_object(path: Path, sop_class: uid.UID) -> Iterator[Dataset]:
    """Read an object of this class. Whatever goes wrong in the block is blamed on the file."""
    try:
        with open_data_set(path):  # This refuses a file that would inflate too far.
            dataset = dcmread(path, force=True)
        if (found := dataset.SOPClassUID) != sop_class:
            raise SctError(f"it is {found.name}; expected {sop_class.name}")
        yield dataset
    except OSError as error:
        raise SctError(f"cannot read {path.name}: {error.strerror or 'it is damaged'}") from error
    except SctError as error:
        raise SctError(f"cannot use {path.name}: {error}") from error
    except Exception as error:  # The parser can raise any kind of error on damaged bytes.
        raise SctError(f"{path.name} is no complete {sop_class.name}: {error!s:.200}") from error


def read_header(
    source: Path | bytes, last_tag: int = _LAST_BEFORE_PIXELS, only: list[int] | None = None
) -> Header:
    """Read the elements up to `last_tag`. It is faster if `only` lists the tags that are needed."""
    with open_data_set(source) as (stream, meta):
        syntax = meta.TransferSyntaxUID
        dataset = read_dataset(
            stream,
            is_implicit_VR=syntax == uid.ImplicitVRLittleEndian,
            is_little_endian=syntax != uid.ExplicitVRBigEndian,
            stop_when=lambda tag, *_: int(tag) > last_tag,
            specific_tags=only,
        )
        if syntax in _PLAIN:  # pydicom goes by what it finds, and not by what the file claims.
            syntax = _PLAIN[bool(dataset.original_encoding[0])]
        if meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
            dataset.SOPClassUID = uid.MediaStorageDirectoryStorage
        return Header(dataset, syntax, stream.tell())
