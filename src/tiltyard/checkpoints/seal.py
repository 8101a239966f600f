"""The end of a checkpoint file, which tells without torch what it is and whether it is whole.

`torch.save` writes a zip archive, and `torch.load` checks none of its checksums. The seal is that
archive's comment, so `torch.load` still reads the file. It has a line of JSON, then a CRC-32 of
every byte before it. Later formats must keep this much, so that they are told from damage.
"""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

from tiltyard.checkpoints.disk import explaining
from tiltyard.errors import CheckpointError

FORMAT_VERSION = 1

_MARK = b"\ntiltyard checkpoint "
_CRC_DIGITS = 8
_NO_COMMENT = b"\0\0"  # an archive's last two bytes are the length of its comment
_ML_AGENTS_KEY = b"_GlobalSteps__global_step"


class DamagedCheckpointError(CheckpointError):
    """The one failure that an older checkpoint can make up for."""


class Seal(NamedTuple):
    step: int
    lessons: dict[str, int]
    saved_at: float  # Unix seconds


def sealed(archive: bytes, seal: Seal) -> bytes:
    comment = _MARK + json.dumps({"format_version": FORMAT_VERSION, **seal._asdict()}).encode()
    length = min(len(comment) + _CRC_DIGITS, 0xFFFF).to_bytes(2, "little")
    body = archive.removesuffix(_NO_COMMENT) + length + comment
    return body + _crc(body)


def read_sealed(path: Path) -> tuple[bytes, Seal]:
    """The archive and the seal of a whole checkpoint that this version can read."""
    with explaining("read", path):
        data = path.read_bytes()
    body = data[:-_CRC_DIGITS]
    archive, mark, line = body.rpartition(_MARK)
    if not mark and _ML_AGENTS_KEY in data:
        raise made_by_ml_agents(path)
    if not mark or data[-_CRC_DIGITS:] != _crc(body):
        raise DamagedCheckpointError(
            f"{path} is damaged, or is not a checkpoint. Restore it from a copy, or use another."
        )
    fields = json.loads(line)
    if fields["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has checkpoint format {fields['format_version']}, and this tiltyard reads "
            f"up to {FORMAT_VERSION}. Upgrade tiltyard to load it."
        )
    return archive[:-2] + _NO_COMMENT, Seal(*(fields[name] for name in Seal._fields))


def made_by_ml_agents(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} was written by mlagents-learn, whose checkpoints tiltyard cannot load yet. "
        "It has not been changed. Go on with mlagents-learn, or train afresh with a new --run-id."
    )


def _crc(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)
