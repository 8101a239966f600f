"""Writes that are atomic, and whose failures say what to do."""

import errno
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tiltyard.atomic import replacing
from tiltyard.errors import CheckpointError


@contextmanager
def explaining(action: str, path: Path) -> Iterator[None]:
    """Turn an OSError into a CheckpointError that starts "Cannot <action> <path>"."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cure = "Free some disk space; what was saved before is intact, and --resume finds it"
        elif isinstance(error, PermissionError):
            cure = "Check its permissions, and close any program that has it open"
        else:
            cure = "Check the path, and that --results-dir and --run-id name a folder you can use"
        reason = error.strerror or error
        raise CheckpointError(f"Cannot {action} {path}: {reason}. {cure}.") from error


def write_file(path: Path, data: bytes) -> None:
    with explaining("write", path), replacing(path) as stream:
        stream.write(data)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_file(path, json.dumps(content, indent=4).encode())
