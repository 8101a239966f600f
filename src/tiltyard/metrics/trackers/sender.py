"""The process that reads a run folder as it grows, and sends it to one service.

The folder is the only queue, so training never waits, and what was not sent can be sent later.
The trainer writes a line to our stdin when the run has ended. Each line on our stdout is a log
level and a message, or is empty to show that no call is stuck.
"""

import logging
import os
import pkgutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import yaml
from filelock import FileLock

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.progress import Ending, read_record
from tiltyard.files import keep_unreadable, write_file
from tiltyard.metrics.trackers.service import Link, Row, ServiceRun
from tiltyard.metrics.writers import read_events

_SECONDS_BETWEEN_LOOKS = 2.0
_SECONDS_BETWEEN_TRIES = 10.0
_SECONDS_WITHOUT_TRAINER = 15.0
_ROWS_AT_ONCE = 50
_LONGEST_REASON = 300


class Trainer:
    """The pipes to the trainer's process."""

    def __init__(self) -> None:
        self.has_ended = threading.Event()
        self.was_killed = False
        # The libraries get neither pipe: they print, and they would ask for a login.
        orders, self._replies = os.fdopen(os.dup(0), "rb", buffering=0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        threading.Thread(target=self._listen, args=[orders], daemon=True).start()

    def log(self, level: int, message: str) -> None:
        self._reply(f"{level} {' '.join(message.split())}")

    def show_life(self) -> None:
        self._reply("")

    def _reply(self, line: str) -> None:
        with suppress(OSError):
            os.write(self._replies, f"{line}\n".encode(errors="replace"))

    def _listen(self, orders: BinaryIO) -> None:
        self.was_killed = not orders.readline()
        self.has_ended.set()
        orders.read()
        time.sleep(_SECONDS_WITHOUT_TRAINER)
        os._exit(1)


class Sender:
    def __init__(self, service: str, folder: Path, name: str, trainer: Trainer) -> None:
        self._service = service
        self._folder = folder
        self._name = name
        self._trainer = trainer
        self._link_file = folder / layout.TRACKERS / f"{service}.json"
        self._run: ServiceRun | None = None
        self._config = b""
        self._offsets: dict[Path, int] = {}

    def follow(self, resumes: bool) -> bool:
        """Until the run has ended. Return whether the service has all of it."""
        link = (resumes and self._earlier_link()) or Link()
        self._save(link)
        is_failing = False
        while True:
            is_last = self._trainer.has_ended.is_set()
            try:
                self._catch_up(link, is_last)
            except Exception as error:
                if not is_failing:
                    self._report(error)
                if is_last or not is_failing:
                    traceback.print_exception(error)
                is_failing = True
            else:
                if is_failing:
                    self._trainer.log(logging.INFO, f"{self._service} has caught up.")
                is_failing = False
            if is_last:
                return not is_failing
            self._trainer.show_life()
            pause = _SECONDS_BETWEEN_TRIES if is_failing else _SECONDS_BETWEEN_LOOKS
            self._trainer.has_ended.wait(pause)

    def _catch_up(self, link: Link, is_last: bool) -> None:
        run = self._run = self._run or self._connect(link)
        ending = Ending.FAILED
        if not self._trainer.was_killed:  # or the folder may hold another run by now
            self._send_config(run)
            self._send_rows(run)
            if is_last:
                run.send_files(self._final_files())
                record = read_record(self._folder / layout.PROGRESS)
                ending = (record and record.ending) or ending
        if is_last:
            self._trainer.show_life()
            run.finish(ending)
            if self._link_file.exists():  # --force takes it away
                self._save(run.link)

    def _connect(self, link: Link) -> ServiceRun:
        open_run: type[ServiceRun] = pkgutil.resolve_name(f"{__package__}.{self._service}:Run")
        self._trainer.show_life()
        run = open_run(link, self._name)
        self._save(run.link)
        self._trainer.log(logging.INFO, f"Sending this run to {self._service}: {run.place}")
        return run

    def _send_config(self, run: ServiceRun) -> None:
        config = (self._folder / layout.CONFIGURATION).read_bytes()
        if config != self._config:
            run.send_config(yaml.safe_load(config))
            self._config = config

    def _send_rows(self, run: ServiceRun) -> None:
        link, offsets = run.link, dict(self._offsets)
        rows = [
            row
            for directory in layout.behavior_dirs(self._folder)
            for path in layout.event_files(directory)
            for row in _read_rows(path, offsets)
            if row.step > link.last_steps.get(row.event_file, -1)
        ]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            self._trainer.show_life()
            run.send_rows(batch := rows[start : start + _ROWS_AT_ONCE])
            link.rows += len(batch)
            link.last_steps |= {row.event_file: row.step for row in batch}
            if run.confirms_rows:
                self._save(link)
        self._offsets = offsets

    def _final_files(self) -> list[Path]:
        files = [self._folder / layout.CONFIGURATION]
        for directory in layout.behavior_dirs(self._folder):
            files += [layout.final_model(directory), layout.best_model(directory)]
        return [path for path in files if path.is_file()]

    def _earlier_link(self) -> Link | None:
        try:
            return Link.model_validate_json(self._link_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            keep_unreadable(self._link_file)
            self._trainer.log(
                logging.WARNING,
                f"{self._link_file} could not be read, so {self._service} gets a new run.",
            )
            return None

    def _save(self, link: Link) -> None:
        write_file(self._link_file, link.model_dump_json().encode())

    def _report(self, error: Exception) -> None:
        reason = f"{type(error).__name__}: {error}"[:_LONGEST_REASON]
        self._trainer.log(
            logging.WARNING,
            f"Cannot send to {self._service} ({reason}). Training goes on, and what is missing is "
            "sent once that is mended.",
        )


def _read_rows(path: Path, offsets: dict[Path, int]) -> list[Row]:
    """Those beyond the file's offset, which is moved on."""
    behavior, start = path.parent.name, offsets.get(path, 0)
    with path.open("rb") as stream:
        if stream.seek(0, os.SEEK_END) < start:  # a resume has shortened it
            start = 0
        stream.seek(start)
        data = stream.read()
    rows: dict[int, Row] = {}  # mlagents-learn writes an event for each scalar
    offsets[path] = start
    for event, end in read_events(data):
        offsets[path] = start + end
        for value in event.summary.value:
            if value.HasField("simple_value"):
                empty = Row(behavior, f"{behavior}/{path.name}", event.step, event.wall_time, {})
                rows.setdefault(event.step, empty).values[value.tag] = value.simple_value
    return list(rows.values())


def main(service: str, folder: str, name: str, start: str) -> int:
    trainer = Trainer()
    # The sender of a trainer that was killed may still be finishing.
    with FileLock(Path(folder, layout.TRACKERS, f"{service}.lock")):
        return 0 if Sender(service, Path(folder), name, trainer).follow(start == "resume") else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
