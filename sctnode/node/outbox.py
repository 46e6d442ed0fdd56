"""The files that wait for a destination, and the hashes that show that they are still whole."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from sctnode.dicom_io.reading.files import read_header
from sctnode.node.queue.deliveries import OutboxFile

_UID_TAGS = [0x00080016, 0x00080018, 0x0020000E]  # These name the class, instance and series.


def list_outbox_folder(folder: Path) -> list[OutboxFile]:
    """List the files in the order of sending, which puts a CT's slices before its companions."""
    files = []
    for path in sorted(folder.iterdir()):
        content = path.read_bytes()
        header = read_header(content, last_tag=_UID_TAGS[-1], only=_UID_TAGS).dataset
        uids = header.SOPClassUID, header.SOPInstanceUID, header.SeriesInstanceUID
        files.append(OutboxFile(path.name, hashlib.sha256(content).hexdigest(), *map(str, uids)))
    return files


def is_whole(folder: Path, files: Sequence[OutboxFile]) -> bool:
    """Whether each of the files is there, with the bytes that it was written with."""
    try:
        return bool(files) and all(
            hashlib.sha256((folder / file.name).read_bytes()).hexdigest() == file.sha256
            for file in files
        )
    except OSError:  # A file that is missing or cannot be read is as bad as one that has changed.
        return False
