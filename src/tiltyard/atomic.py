"""Replace a file so that a kill, a power cut or a full disk leaves the old one or the new one."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".tiltyard-tmp"

# On Windows a virus scanner or an indexer holds a new file for a moment, which blocks a rename.
_RENAME_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content becomes `path` if the block ends well. Raises OSError."""
    temporary = path.with_name(path.name + TEMPORARY_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        rename(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()
    _sync_directory(path.parent)


def rename(source: Path, target: Path) -> None:
    for pause in _RENAME_PAUSES:
        try:
            source.replace(target)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    source.replace(target)


def _sync_directory(directory: Path) -> None:
    """Make a rename outlast a power cut, on the file systems that offer it."""
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
