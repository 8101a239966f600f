"""The framing of a `.demo` file: a header, a behaviour's description, then one agent's records."""

import logging
import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tiltyard.errors import TiltyardError
from tiltyard.unity.messages import Message, parse

logger = logging.getLogger(__name__)

MAX_RECORDS = 5_000_000  # a day of play at 50 decisions a second
MAX_RECORD_BYTES = 2**29

_HEADER_BYTES = 33
_NEWEST_VERSION = 1
_RECORD_AGAIN = "Restore it from a copy, or record it again."


class DemonstrationError(TiltyardError):
    """A recording cannot be read, or does not fit its behaviour."""


def demo_paths(path: Path) -> list[Path]:
    """The file itself, or the recordings directly in a folder."""
    with _reading(path):
        if not path.is_dir():
            return [path]
        # macOS leaves a ._NAME companion beside each file on a foreign disk.
        paths = sorted(
            file
            for file in path.iterdir()
            if file.suffix.lower() == ".demo" and not file.name.startswith("._") and file.is_file()
        )
    if not paths:
        raise DemonstrationError(
            f"The folder {path} holds no .demo file. Name the file, or the folder that it is "
            "directly in: subfolders are not searched."
        )
    return paths


class DemoFile:
    """Finds the records on opening, and parses them only on request."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._starts, self._lengths = array("q"), array("q")
        with _reading(path):
            if not path.is_file():  # opening a pipe could wait for ever
                raise DemonstrationError(
                    f"There is no demonstration file at {path.absolute()}. Give the path of a "
                    ".demo file or of a folder of them, from the current folder."
                )
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                self._read_opening(file, size)
                self._find_records(file, size)

    def __len__(self) -> int:
        return len(self._starts)

    def records(self, indices: Sequence[int]) -> list[Message]:
        records = []
        with _reading(self.path), self.path.open("rb") as file:
            for index in indices:
                record = _as_record(self._payload(file, index))
                if record is None:
                    raise DemonstrationError(
                        f"Record {index + 1:,} of {self.path} is damaged. {_RECORD_AGAIN}"
                    )
                records.append(record)
        return records

    def _read_opening(self, file: BinaryIO, size: int) -> None:
        header = _next_message("DemoHeader", file, min(size, _HEADER_BYTES))
        file.seek(_HEADER_BYTES)
        brain = _next_message("Brain", file, size)
        if header is None or brain is None or header.records < 0:
            file.seek(0)
            if file.read(32).startswith(b"version https://git-lfs"):
                raise DemonstrationError(
                    f"{self.path} is a Git LFS pointer, not the recording. Run `git lfs pull`."
                )
            raise DemonstrationError(
                f"{self.path} ({size:,} bytes) does not begin as an ML-Agents demonstration does. "
                "Give a .demo file that a Demonstration Recorder wrote."
            )
        if not 0 <= header.version <= _NEWEST_VERSION:
            raise DemonstrationError(
                f"{self.path} has version {header.version} of the .demo format, but tiltyard reads "
                f"up to {_NEWEST_VERSION}. Upgrade tiltyard."
            )
        self.brain: Message = brain
        self.name: str = header.name.decode(errors="replace")
        self.records_in_header: int = header.records  # 0 if the recording crashed

    def _find_records(self, file: BinaryIO, size: int) -> None:
        # A finished file may end in stray bytes, so its count is what says where to stop.
        promised = self.records_in_header
        self._require_few_records(promised)
        for _ in range(promised or MAX_RECORDS + 1):
            length = _next_length(file, size)
            if length is None:
                break
            if length > MAX_RECORD_BYTES:
                raise DemonstrationError(
                    f"Record {len(self) + 1:,} of {self.path} takes {length:,} bytes, above the "
                    f"limit of {MAX_RECORD_BYTES:,}. Record with smaller sensors."
                )
            self._starts.append(file.tell())
            self._lengths.append(length)
            file.seek(length, os.SEEK_CUR)
        self._require_few_records(len(self))
        if len(self):
            self._refuse_early_format(self._payload(file, 0))
        if not promised:
            while len(self) and _as_record(self._payload(file, -1)) is None:
                del self._starts[-1], self._lengths[-1]
        elif len(self) < promised:
            logger.warning(
                "%s is cut short: it has %d of its %d records. Those are used.",
                self.path,
                len(self),
                promised,
            )

    def _require_few_records(self, count: int) -> None:
        if count > MAX_RECORDS:
            raise DemonstrationError(
                f"{self.path} has {count:,} records or more, above the limit of {MAX_RECORDS:,}. "
                "Make several shorter recordings, and give their folder."
            )

    def _refuse_early_format(self, first: bytes) -> None:
        early = parse("EarlyDemoRecord", first)
        if early is not None and (early.action or early.id):
            raise DemonstrationError(
                f"{self.path} is in the early .demo format of the ML-Agents betas, which tiltyard "
                "does not read. Record it again with a current package."
            )

    def _payload(self, file: BinaryIO, index: int) -> bytes:
        file.seek(self._starts[index])
        return file.read(self._lengths[index])


def _as_record(data: bytes) -> Message | None:
    record = parse("DemoRecord", data)
    return record if record is not None and record.HasField("agent") else None


def _next_length(file: BinaryIO, end: int) -> int | None:
    """Read the prefix of the next message. None unless all of one follows, before `end`."""
    length = 0
    for shift in range(0, 35, 7):
        byte = file.read(1)
        if not byte:
            break
        length |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return length if 0 < length <= end - file.tell() else None
    return None


def _next_message(kind: str, file: BinaryIO, end: int) -> Message | None:
    length = _next_length(file, end)
    return parse(kind, file.read(length)) if length and length <= MAX_RECORD_BYTES else None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DemonstrationError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
