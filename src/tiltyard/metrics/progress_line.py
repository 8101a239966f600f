"""Progress as one line that overwrites itself, which notebooks show without any widget."""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from tiltyard.metrics.console import Progress, StepTime, duration, for_terminal, one_line

_SECONDS_BETWEEN = 0.5  # a notebook keeps every line that it is sent
_BAR = 20  # characters


def is_watched() -> bool:
    """In a notebook, or in a terminal that the log does not show progress in already."""
    if sys.stdout and sys.stdout.isatty():
        return not logging.getLogger("tiltyard").isEnabledFor(logging.INFO)
    return "ipykernel" in sys.modules


class ProgressLine:
    def __init__(self, read: Callable[[], Mapping[str, Progress]], waiting: str) -> None:
        """`waiting` is shown until `read` has a behaviour."""
        self._read, self._waiting = read, waiting
        self._first: dict[str, StepTime] = {}
        self._due = 0.0
        self._shown = ""

    def update(self) -> None:
        if time.monotonic() >= self._due:
            self._draw("")

    def close(self) -> None:
        self._waiting = ""
        self._draw("\n")

    def _draw(self, end: str) -> None:
        self._due = time.monotonic() + _SECONDS_BETWEEN
        if (stream := sys.stdout) is None:  # pythonw.exe
            return
        parts = [self._in_words(name, progress) for name, progress in self._read().items()]
        line = for_terminal(" | ".join(parts) or self._waiting, stream)
        if line == self._shown and not end:
            return
        with suppress(OSError):  # a closed terminal is no reason to stop training
            if stream.isatty():  # a line that wraps cannot be overwritten
                line = line[: shutil.get_terminal_size().columns - 1]
            stream.write(f"\r{line.ljust(len(self._shown))}{end}")
            stream.flush()
        self._shown = line

    def _in_words(self, name: str, progress: Progress) -> str:
        now, left = StepTime.now(progress.step), progress.max_steps - progress.step
        speed = now.speed_since(self._first.setdefault(name, now))
        done = progress.step / progress.max_steps if left > 0 else 1.0
        bar = "#" * int(_BAR * done)
        words = [f"{one_line(name)} [{bar:.<{_BAR}}] {progress.step:,} steps"]
        if progress.mean_reward is not None:
            words.append(f"reward {progress.mean_reward:.3f}")
        if left > 0 and speed > 0:
            words.append(f"{duration(left / speed)} left")
        return ", ".join(words)
