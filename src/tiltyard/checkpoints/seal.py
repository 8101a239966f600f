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
from tiltyard.checkpoints.ml_agents.files import is_whole_checkpoint
from tiltyard.errors import CheckpointError

FORMAT_VERSION = 1

_MARK = b"\ntiltyard checkpoint "
_CRC_DIGITS = 8
_NO_COMMENT = b"\0\0"  # an archive's last two bytes are the length of its comment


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
    """The archive and the seal of a whole checkpoint that this version can read.

    One of mlagents-learn has no seal. It gets the step in its name, and counts as older than ours.
    """
    with explaining("read", path):
        data = path.read_bytes()
    body = data[:-_CRC_DIGITS]
    archive, mark, line = body.rpartition(_MARK)
    if not mark and is_whole_checkpoint(data):
        step = path.stem.rpartition("-")[2]
        return data, Seal(int(step) if step.isdecimal() else 0, {}, saved_at=0)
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


def _crc(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)
