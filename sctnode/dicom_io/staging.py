"""Output that appears whole or not at all, and is on the disk once it has appeared."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial-"


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, so that they outlast a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_to_disk(folder.parent)


def write_whole(target: Path, content: bytes) -> None:
    """As `staged` does for one file, without the cost of a folder to work in."""
    make_folder(target.parent)
    descriptor, draft = tempfile.mkstemp(prefix=PARTIAL, dir=target.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(target)
    except BaseException:
        Path(draft).unlink()
        raise
    sync_to_disk(target.parent)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path to create a file or folder at. It becomes `target` if the block succeeds."""
    # An existing folder is filled and not replaced: it may be a mount point or in use.
    fill = target.is_dir()
    home = target if fill else target.absolute().parent
    make_folder(home)
    workspace = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=home))
    try:
        yield (draft := workspace / (target.name or "draft"))
        files = list(draft.iterdir()) if draft.is_dir() else []
        for path in (*files, draft):
            sync_to_disk(path)
        for path in files if fill else [draft]:
            path.replace(home / path.name)
        sync_to_disk(home)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)
