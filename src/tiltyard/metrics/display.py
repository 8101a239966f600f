"""The live display at the foot of a terminal. Importing this module imports rich."""

import sys
from collections import defaultdict, deque
from contextlib import suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tiltyard.metrics.console import (
    Progress,
    ProgressBoard,
    StepTime,
    duration,
    for_terminal,
    one_line,
)

_FRAMES_PER_SECOND = 2
_SPEED_SECONDS = 30  # long enough to span the pauses for updates


class Display:
    """Draws a board from its own thread. Whatever is printed meanwhile appears above it."""

    def __init__(self, board: ProgressBoard, heading: str = "Behaviour") -> None:
        self._heading = heading
        self._board = board
        self._marks: dict[str, deque[StepTime]] = defaultdict(
            lambda: deque(maxlen=_FRAMES_PER_SECOND * _SPEED_SECONDS)
        )
        # With soft_wrap, a long log line stays one line for those who copy or record it.
        self._console = Console(
            file=sys.stdout, soft_wrap=True, markup=False, emoji=False, highlight=False
        )
        self._live = Live(
            console=self._console,
            get_renderable=self._frame,
            refresh_per_second=_FRAMES_PER_SECOND,
            transient=True,
            redirect_stderr=sys.stderr is not None and sys.stderr.isatty(),
        )

    def start(self) -> None:
        if self._console.is_interactive:
            self._live.start(refresh=True)
            self._console.show_cursor(True)  # or a kill would leave the shell without one

    def stop(self) -> None:
        with suppress(OSError):  # the terminal may be gone
            self._live.stop()

    def _frame(self) -> RenderableType:
        table = Table(box=None, pad_edge=False, header_style="dim")
        # Cropped, because legacy code pages have no ellipsis.
        table.add_column(self._heading, no_wrap=True, overflow="crop", max_width=24)
        table.add_column("", max_width=30, overflow="crop")
        for heading in ("Done", "Step", "Left", "Steps/s", "Reward"):
            table.add_column(heading, justify="right", no_wrap=True, overflow="crop")
        for name, progress in list(self._board.behaviors.items()):
            table.add_row(*self._row(name, progress))
        load = self._board.load
        if load is None:
            return table
        shares = f"game {load.game:.0%}, acting {load.acting:.0%}, learning {load.learning:.0%}"
        return Group(table, Text(f"Time: {shares}", style="dim", no_wrap=True, overflow="crop"))

    def _row(self, name: str, progress: Progress) -> list[RenderableType]:
        step, marks = progress.step, self._marks[name]
        mark = StepTime.now(step)
        # Each log line redraws the display, and must not shorten the span of the marks.
        if not marks or mark.moment - marks[-1].moment > 0.5 / _FRAMES_PER_SECOND:
            marks.append(mark)
        speed = mark.speed_since(marks[0])
        left = progress.max_steps - step
        done = step / progress.max_steps if left > 0 else 1.0
        return [
            Text(for_terminal(one_line(name), self._console.file)),
            ProgressBar(total=1.0, completed=done),
            f"{int(100 * done)}%",
            f"{step:,}",
            duration(left / speed) if left > 0 and speed > 0 else "-",
            f"{speed:,.0f}",
            "-" if progress.mean_reward is None else f"{progress.mean_reward:.3f}",
        ]
