"""A replay buffer on disk: an `.npz` archive, streamed in pieces since it may be gigabytes."""

import json
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path

from numpy.lib import format as npy

from tiltyard.atomic import replacing
from tiltyard.checkpoints.disk import explaining
from tiltyard.specs import Array

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def write_replay(path: Path, arrays: Mapping[str, Array]) -> None:
    with (
        explaining("write", path),
        replacing(path) as stream,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        contents = {"format_version": FORMAT_VERSION, "arrays": list(arrays)}
        archive.comment = json.dumps(contents).encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def read_replay(path: Path) -> dict[str, Array] | None:
    """None if there is none to use: training can always collect a new one."""
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            contents = json.loads(archive.comment)
            if contents["format_version"] != FORMAT_VERSION:
                raise ValueError(f"it has format {contents['format_version']}; upgrade tiltyard")
            return {name: _read_array(archive, name) for name in contents["arrays"]}
    except Exception as error:  # zipfile and numpy meet damage with a dozen kinds
        logger.warning("Cannot load %s (%s). The replay buffer starts empty.", path, error)
        return None


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(f"{name}.npy") as member:
        array = npy.read_array(member, allow_pickle=False)
        if member.read(1):  # zipfile compares the checksum only on reaching the end
            raise ValueError(f"{name} is damaged")
        return array
