"""Where summaries are written: TensorBoard's event files, `stats.csv`, and users' own writers."""

import csv
import io
import logging
import math
import os
import struct
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tiltyard.checkpoints import layout
from tiltyard.errors import SettingsError
from tiltyard.files import keep_unreadable, replacing
from tiltyard.metrics import tags
from tiltyard.metrics.statistics import BUCKET_EDGES, Tally
from tiltyard.metrics.trackers import tensorboard_sync
from tiltyard.plugins import load_plugin
from tiltyard.settings.overrides import TRACKERS
from tiltyard.specs import Array

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<QI")  # a record: its length, that length's checksum,
_FOOTER = struct.Struct("<I")  # then its data, and the data's checksum

MAX_TAGS = 2000  # each new one rewrites the file

_FIRST_COLUMNS = (tags.STEP, "Time Elapsed", tags.IS_TRAINING)
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # the wide forms count in East Asia
_OWN_TAGS = (tags.CUMULATIVE_REWARD, tags.EPISODE_LENGTH, "Policy/", "Losses/")  # may come late
_MOST_UNWRITTEN_ROWS = 10_000

_Row = Mapping[str, object]


@dataclass(frozen=True)
class Summary:
    """One behaviour's statistics over its last `summary_freq` steps."""

    behavior: str
    step: int
    statistics: Mapping[str, float]  # by their names in TensorBoard


class EventFile:
    """The events since one start of a run, in a behaviour's folder. Methods raise OSError.

    Only TensorBoard's message classes are imported. Its own writer takes 0.3 s to import, and
    writes from a thread, where a full disk cannot be handled.
    """

    def __init__(self, directory: Path, step: int, hyperparameters: str, resumed: bool) -> None:
        from tensorboard.compat.proto import event_pb2

        self._event = event_pb2.Event
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # files are read in name order
        host = tensorboard_sync.host_in_name()
        self._path = directory / f"{layout.EVENTS}{seconds}.{host}{nanoseconds:09}.tiltyard"
        self._step = step
        self._resumed = resumed
        self._size = 0
        text = {
            "tag": "Hyperparameters/text_summary",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {
                "dtype": "DT_STRING",
                "tensor_shape": {"dim": [{"size": 1}]},
                "string_val": [hyperparameters.encode(errors="replace")],
            },
        }
        self._opening = (
            self._record(file_version="brain.Event:2")
            + self._record(step=step, summary={"value": [text]})
            # A TensorBoard that is already running forgets what it has from this step on.
            + self._record(step=step + 1, session_log={"status": "START"})
        )

    def start(self) -> None:
        """Drop the events that this start of the run supersedes, and begin its file."""
        try:
            for old in layout.event_files(self._path.parent):
                if self._resumed:
                    self._cut_after_step(old)
                else:
                    old.unlink()
        finally:
            self._append(b"")
            tensorboard_sync.announce(self._path.parent)

    def write(self, step: int, tallies: Mapping[str, Tally]) -> None:
        values: list[dict[str, Any]] = []
        for tag, tally in tallies.items():
            values.append({"tag": tag, "simple_value": tally.value})
            if tally.buckets is not None and math.isfinite(tally.sum):
                values.append({"tag": f"{tag}_hist", "histo": _histogram(tally, tally.buckets)})
        self._append(self._record(step=step, summary={"value": values}))

    def _append(self, records: bytes) -> None:
        with self._path.open("ab") as stream:
            if stream.tell() > self._size:
                stream.truncate(self._size)  # a torn record would hide all that follow it
            elif stream.tell() < self._size:
                self._size = stream.truncate(0)  # someone has deleted the file
            if not self._size:
                records = self._opening + records
            stream.write(records)
        self._size += len(records)

    def _cut_after_step(self, path: Path) -> None:
        offset = 0
        for event, end in read_events(path.read_bytes()):  # what we cannot read is left as it is
            if event.step > self._step:
                os.truncate(path, offset)
                return
            offset = end

    def _record(self, **fields: Any) -> bytes:
        data: bytes = self._event(wall_time=time.time(), **fields).SerializeToString()
        header = _HEADER.pack(len(data), _checksum(len(data).to_bytes(8, "little")))
        return header + data + _FOOTER.pack(_checksum(data))


def read_events(data: bytes) -> Iterator[tuple[Any, int]]:
    """Each event with the offset of its end, up to the first that is torn or damaged."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto import event_pb2

    offset = 0
    while (start := offset + _HEADER.size) <= len(data):
        length, checksum = _HEADER.unpack_from(data, offset)
        if checksum != _checksum(data[offset : offset + 8]):
            return
        end = start + length
        if (offset := end + _FOOTER.size) > len(data):
            return
        if _FOOTER.unpack_from(data, end)[0] != _checksum(data[start:end]):
            return
        try:
            yield event_pb2.Event.FromString(data[start:end]), offset
        except DecodeError:
            return


def _histogram(tally: Tally, buckets: Array) -> dict[str, Any]:
    # An empty bucket is needed only where it gives the next one its left edge.
    filled = buckets > 0
    kept = filled | np.append(filled[1:], False)
    return {
        "min": tally.min,
        "max": tally.max,
        "num": tally.count,
        "sum": tally.sum,
        "sum_squares": tally.count * (tally.std * tally.std + tally.mean * tally.mean),
        "bucket_limit": BUCKET_EDGES[kept].tolist(),
        "bucket": buckets[kept].tolist(),
    }


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = tuple(map(_crc_of_byte, range(256)))


def _checksum(data: bytes) -> int:
    """The masked CRC-32C of the TFRecord format."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class StatsTable:
    """`stats.csv`: a row for each summary, and a column for each tag seen so far.

    Methods raise OSError or CheckpointError. Rows that could not be written, as while Excel has the
    file open, go out with the next one.
    """

    def __init__(self, directory: Path, step: int, resumed: bool) -> None:
        self._path = directory / layout.STATS
        self._last_step = step if resumed else -1  # later rows in the file are void
        self._columns: list[str] = []  # empty while the file needs rewriting
        self._size = 0  # as we left it
        self._tags: set[str] = set()
        self._is_full = False
        self._unwritten: deque[_Row] = deque(maxlen=_MOST_UNWRITTEN_ROWS)

    def start(self) -> None:
        """Drop the rows that this start of the run supersedes."""
        if self._path.exists():
            self._rewrite()

    def write(self, step: int, elapsed: float, training: bool, values: Mapping[str, float]) -> None:
        row: dict[str, object] = dict(
            zip(_FIRST_COLUMNS, (step, f"{elapsed:.3f}", int(training)), strict=True)
        )
        row |= {_heading(tag): f"{value:.9g}" for tag, value in values.items() if self._admit(tag)}
        self._unwritten.append(row)
        columns, self._columns = self._columns, []
        if row.keys() <= set(columns) and self._is_as_we_left_it():
            with self._path.open("ab") as stream:
                self._size += stream.write(_encode(columns, [row]))
            self._columns = columns
        else:
            self._rewrite()
        self._unwritten.clear()
        self._last_step = step

    def _is_as_we_left_it(self) -> bool:
        return self._path.exists() and self._path.stat().st_size == self._size

    def _admit(self, tag: str) -> bool:
        if len(self._tags) < MAX_TAGS or tag.startswith(_OWN_TAGS):
            self._tags.add(tag)
        elif tag not in self._tags and not self._is_full:
            self._is_full = True
            logger.warning(
                "%s has no room for %r, or any statistic beyond the first %d, though TensorBoard "
                "gets them. Keep counters and ids out of the names of the game's statistics.",
                self._path,
                tag,
                MAX_TAGS,
            )
        return tag in self._tags

    def _rewrite(self) -> None:
        rows = [*self._valid_rows(), *self._unwritten]
        columns = list(dict.fromkeys([*_FIRST_COLUMNS, *(key for row in rows for key in row)]))
        with replacing(self._path) as stream:
            self._size = stream.write(
                _encode(columns, [{column: column for column in columns}, *rows])
            )
        self._columns = columns

    def _valid_rows(self) -> list[dict[str, str]]:
        try:
            rows = _rows_in(self._path.read_text(encoding="utf-8-sig"))
            return [row for row in rows if int(row[tags.STEP]) <= self._last_step]
        except FileNotFoundError:
            return []
        except (ValueError, KeyError, csv.Error):  # as a spreadsheet may have saved it
            keep_unreadable(self._path)
            return []


def _rows_in(text: str) -> list[dict[str, str]]:
    rows = list(csv.DictReader(io.StringIO(text.rstrip("\0"))))
    if rows and not text.endswith("\n") and None in rows[-1].values():
        rows.pop()  # a crash has torn it
    if any(cell and not column for row in rows for column, cell in row.items()):
        raise ValueError("a cell has no heading")
    filled = ({column: cell for column, cell in row.items() if cell} for row in rows)
    return [row for row in filled if row]


def _heading(tag: str) -> str:
    return as_text_cell(f"'{tag}" if tag in (*_FIRST_COLUMNS, "") else tag)


def as_text_cell(text: str) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe as text."""
    if text.lstrip().startswith(_FORMULA_STARTS):
        text = f"'{text}"
    return text.replace(";", ",")  # in many countries Excel would start a new cell there


def _encode(columns: list[str], rows: Iterable[_Row]) -> bytes:
    text = io.StringIO()
    csv.DictWriter(text, columns, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class Writers:
    """Users' own writers of statistics. One that fails must not end the run."""

    def __init__(self, names: Sequence[str]) -> None:
        own = [name for name in names if name not in TRACKERS]
        self._makers = {n: load_plugin(n, "tiltyard.stats_writers", "stats_writers") for n in own}
        self._writers: dict[str, Any] = {}
        self._have_failed: set[str] = set()

    def open(self, run_folder: Path) -> None:
        for name, make in self._makers.items():
            try:
                self._writers[name] = writer = make(run_folder)
                writer.write  # noqa: B018
            except Exception as error:
                raise SettingsError(
                    f"stats_writers: {name} could not be started ({error!r}). It must take the "
                    "run folder's path, and have a method write(summary)."
                ) from error

    def write(self, summary: Summary) -> None:
        self._call("write", summary)

    def close(self) -> None:
        self._call("close")
        self._writers.clear()

    def _call(self, method: str, *arguments: object) -> None:
        for name, writer in self._writers.items():
            try:
                if hasattr(writer, method):
                    getattr(writer, method)(*arguments)
            except Exception as error:
                if name not in self._have_failed:
                    logger.warning("The writer %s failed: %r. Training goes on.", name, error)
                self._have_failed.add(name)
