"""Output that appears whole or not at all, and is on the disk once it has appeared."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial-"
_WRITERS = ThreadPoolExecutor(8)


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


@contextmanager
def written_meanwhile(folder: Path, content: bytes) -> Iterator[Callable[[Path], None]]:
    """Write and sync a file while the block runs. The block may then give it its place."""
    draft = folder / f"{PARTIAL}{uuid.uuid4().hex}"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_SYNC, 0o600)
    written = _WRITERS.submit(_write_all, descriptor, content)

    def place(target: Path) -> None:
        make_folder(target.parent)
        written.result()
        draft.replace(target)
        sync_to_disk(target.parent)

    try:
        yield place
    finally:
        written.exception()
        os.close(descriptor)
        draft.unlink(missing_ok=True)


def _write_all(descriptor: int, content: bytes) -> None:
    rest = memoryview(content)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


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
