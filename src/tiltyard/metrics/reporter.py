"""Sends each summary to the console, TensorBoard, `stats.csv` and the gauges."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tiltyard.errors import CheckpointError
from tiltyard.metrics import tags
from tiltyard.metrics.console import (
    TERMINAL_ONLY,
    Load,
    Progress,
    ProgressBoard,
    StepTime,
    one_line,
)
from tiltyard.metrics.statistics import Statistics, Tally
from tiltyard.metrics.timers import Timers
from tiltyard.metrics.writers import EventFile, StatsTable, Summary
from tiltyard.settings.behavior import BehaviorSettings

logger = logging.getLogger(__name__)


@dataclass
class _Outputs:
    directory: Path
    events: EventFile
    table: StatsTable
    last_summary: StepTime


class Reporter:
    """A context manager. Its creation starts the clock of `Time Elapsed`."""

    def __init__(
        self, timers: Timers, listeners: Sequence[Callable[[Summary], object]] = ()
    ) -> None:
        self._listeners = listeners
        self._timers = timers
        self._started = time.perf_counter()
        self._outputs: dict[str, _Outputs] = {}
        self._board = ProgressBoard()
        self._cleanup = ExitStack()
        self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start_behavior(
        self, name: str, directory: Path, settings: BehaviorSettings, step: int, resumed: bool
    ) -> None:
        """Drop the summaries in `directory`: on a resume those beyond `step`, otherwise all."""
        listing = "\n".join(_listing(settings.model_dump(mode="json")))
        shown = "\n".join(_listing(settings.without_defaults()))
        if logger.isEnabledFor(logging.DEBUG):
            shown = listing
        logger.info("Hyperparameters for behavior name %s: \n%s", one_line(name), shown)
        events = EventFile(directory, step, listing, resumed)
        table = StatsTable(directory, step, resumed)
        with self._surviving_disk_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            events.start()
        with self._surviving_disk_errors(directory):
            table.start()
        self._outputs[name] = _Outputs(directory, events, table, StepTime.now(step))
        self._board.behaviors[name] = Progress(step, settings.max_steps)
        is_watched = logger.isEnabledFor(logging.INFO) and sys.stdout and sys.stdout.isatty()
        if len(self._outputs) == 1 and is_watched:
            from tiltyard.metrics.display import Display

            display = Display(self._board)
            self._cleanup.callback(display.stop)
            display.start()

    def summarize(
        self, name: str, step: int, statistics: Statistics, training: bool, holds_back: bool = False
    ) -> None:
        """Report `statistics` under `step`, and empty it. `holds_back`: it omits ended episodes."""
        outputs = self._outputs[name]
        elapsed = time.perf_counter() - self._started
        tallies = {one_line(tag): tally for tag, tally in statistics.drain().items()}
        logger.info(
            "%s", _summary_line(one_line(name), step, elapsed, tallies, training, holds_back)
        )
        self._log_speed(name, step)
        with self._surviving_disk_errors(outputs.directory):
            outputs.events.write(step, tallies)
        values = {tag: tally.value for tag, tally in tallies.items()}
        with self._surviving_disk_errors(outputs.directory):
            outputs.table.write(step, elapsed, training, values)
        gauges = {tag: (tally.mean, tally.sum) for tag, tally in tallies.items()}
        gauges |= {tags.STEP: (step, step), tags.IS_TRAINING: (training, training)}
        for tag, (mean, total) in gauges.items():
            stem = f"{name}.{tag}".replace("/", ".").replace(" ", "")
            self._timers.set_gauge(f"{stem}.mean", float(mean))
            self._timers.set_gauge(f"{stem}.sum", float(total))
        for listener in self._listeners:
            listener(Summary(name, step, values))

    def show_progress(self, name: str, step: int, mean_reward: float | None) -> None:
        """Only stores its figures. With None, the last reward stays on show."""
        progress = self._board.behaviors[name]
        progress.step = step
        if mean_reward is not None:
            progress.mean_reward = mean_reward

    def show_load(self, game: float, acting: float, learning: float) -> None:
        """Only stores its figures, which are shares of the time, from 0 to 1."""
        self._board.load = Load(game, acting, learning)

    def _log_speed(self, name: str, step: int) -> None:
        outputs, load = self._outputs[name], self._board.load
        # Steps arrive in lumps, so the true count may be well past the summary's round one.
        mark = StepTime.now(max(step, self._board.behaviors[name].step))
        if mark.step == outputs.last_summary.step:
            return
        line = f"Speed of {one_line(name)}: {mark.speed_since(outputs.last_summary):,.0f} steps/s."
        if load is not None:
            line += (
                f" Busy: players {load.game:.0%}, collectors {load.acting:.0%},"
                f" learner {load.learning:.0%}."
            )
        logger.info("%s", line, extra=TERMINAL_ONLY)
        outputs.last_summary = mark

    @contextmanager
    def _surviving_disk_errors(self, directory: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, CheckpointError) as error:
            if not self._has_warned:
                logger.warning(
                    "Cannot write statistics in %s: %s. Training goes on, but curves may have "
                    "gaps. Free some disk space, or close the program that has the file open.",
                    directory,
                    getattr(error.__cause__ or error, "strerror", None) or error,
                )
            self._has_warned = True


def _summary_line(
    name: str,
    step: int,
    elapsed: float,
    tallies: Mapping[str, Tally],
    training: bool,
    holds_back: bool,
) -> str:
    head = f"{name}. Step: {step}. Time Elapsed: {elapsed:.3f} s."
    state = "Training." if training else "Not Training."
    if ratio := tallies.get(tags.STEPS_PER_UPDATE):
        state += f" Steps per update: {ratio.mean:.1f}."
    reward = tallies.get(tags.CUMULATIVE_REWARD)
    if reward is None and holds_back:
        return f"{head} The reward is shown once the longer episodes have ended too. {state}"
    if reward is None:
        return f"{head} No episode was completed since last summary. {state}"
    group, elo = tallies.get(tags.GROUP_CUMULATIVE_REWARD), tallies.get(tags.ELO)
    second = f"Mean Group Reward: {group.mean:.3f}" if group else f"Std of Reward: {reward.std:.3f}"
    rating = f" ELO: {elo.mean:.3f}." if elo else ""
    return f"{head} Mean Reward: {reward.mean:.3f}. {second}. {state}{rating}"


def _listing(keys: Mapping[str, Any], indent: str = "\t") -> Iterator[str]:
    """The leading tab also makes TensorBoard show the text as it is, not as Markdown."""
    for key, value in keys.items():
        if isinstance(value, dict):
            yield f"{indent}{key}:\t"
            yield from _listing(value, indent + "  ")
        else:
            yield f"{indent}{key}:\t{one_line(str(value))}"
