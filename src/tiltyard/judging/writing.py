"""Writing a file that the user named."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tiltyard.atomic import replacing
from tiltyard.errors import SettingsError


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A place that cannot be written fails on entry, before any work is done."""
    try:
        with replacing(path) as stream:
            yield stream
    except OSError as error:
        raise SettingsError(
            f"Cannot write {path}: {error.strerror or error}. Check the path and the free space."
        ) from error
