"""`tiltyard status`."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tiltyard.checkpoints import layout
from tiltyard.checkpoints.progress import FORMAT_VERSION
from tiltyard.cli.main import parser_of, show, warn_on_stderr
from tiltyard.cli.tables import aligned
from tiltyard.errors import CheckpointError
from tiltyard.evaluation.status import RunStatus, State, find_runs, status_of
from tiltyard.metrics.console import duration
from tiltyard.metrics.overview import details, lesson_in_words, seconds_left, trend
from tiltyard.settings.run import CheckpointSettings
from tiltyard.settings.section import local_path

_HEADINGS = ("Run", "State", "Behaviour", "Step", "Left", "Reward", "Trend", "Lesson", "Warnings")
_EXPLANATIONS = {
    State.WAITING: "The trainer is waiting for the game to connect.",
    State.INFERENCE: "A model is playing, and nothing is learned.",
    State.KILLED: "Its process has gone without a word. --resume continues from its last save.",
    State.UNKNOWN: "Its files do not tell whether it is still running.",
}


def run(words: Sequence[str]) -> None:
    parser = parser_of("status")
    add = parser.add_argument
    add("run", nargs="?", metavar="RUN", help="A run id, a run's folder, or a folder of runs.")
    default = CheckpointSettings().results_dir
    add(
        "--results-dir",
        default=default,
        help=f"The folder that holds the runs. Default: {default}.",
    )
    add("--json", action="store_true", help="Print the same for a program to read.")
    add("--debug", action="store_true", help="Show tracebacks.")
    typed = parser.parse_args(words)
    warn_on_stderr(typed.debug)

    results = local_path(typed.results_dir)
    places = [results / local_path(typed.run), local_path(typed.run)] if typed.run else [results]
    if typed.run in (".", ".."):
        places.reverse()
    runs = next(filter(None, map(find_runs, places)), None)
    if not runs:
        raise CheckpointError(
            f"There is no run in {' or '.join(map(str, dict.fromkeys(places)))}. Give a run id, or "
            "the path of a run's folder, or name the folder of your runs with --results-dir."
        )
    statuses = [status_of(each) for each in runs]
    if typed.json:
        content = {"format_version": FORMAT_VERSION, "runs": [*map(_as_data, statuses)]}
        show(json.dumps(content, indent=2))
    else:
        show("\n".join(_page(statuses[0]) if len(statuses) == 1 else _table(statuses)))


def _as_data(status: RunStatus) -> dict[str, Any]:
    data = status.record.model_dump(mode="json", exclude={"ending"})
    for name, behavior in status.record.behaviors.items():
        extra = {"seconds_left": seconds_left(behavior), "trend": trend(behavior.history)}
        data["behaviors"][name] |= extra
    return {"path": str(status.path), "state": status.state, "alive": status.is_alive, **data}


def _page(status: RunStatus) -> Iterator[str]:
    record, now = status.record, time.time()
    words = _EXPLANATIONS.get(status.state, record.reason)
    if status.state is State.IDLE:
        pause = duration(now - (record.stepped_at or now))
        words = (
            f"No step has come for {pause}. The game is paused or stopped, or an update is long."
        )
    yield f"{status.path}: {status.state}." + (f" {words}" if words else "")
    if record.updated_at and status.state not in (State.WAITING, State.INFERENCE):
        times = f"Last written {_clock(record.updated_at)}"
        if record.started_at:
            times += f", {duration(record.updated_at - record.started_at)} after it started"
        yield f"  {times}."
    log = status.path / layout.LOG
    yield from details(record, status.path, log if log.exists() else None)


def _table(statuses: Sequence[RunStatus]) -> Iterator[str]:
    rows = [_HEADINGS, *(row for status in statuses for row in _rows(status))]
    yield from aligned(rows)
    yield "\n`tiltyard status RUN` tells more of one run, and spells out its warnings."


def _rows(status: RunStatus) -> Iterator[tuple[str, ...]]:
    run = str(status.path), str(status.state)
    if not status.record.behaviors:
        yield (*run, *["-"] * (len(_HEADINGS) - len(run)))
    for name, behavior in status.record.behaviors.items():
        reward = "-" if behavior.reward is None else f"{behavior.reward:.3f}"
        yield (
            *run,
            name,
            f"{behavior.step:,}",
            duration(left) if (left := seconds_left(behavior)) else "-",
            reward if behavior.elo is None else f"ELO {behavior.elo:.0f}",
            trend(behavior.history) or "-",
            ", ".join(map(lesson_in_words, status.record.lessons.values())) or "-",
            str(len(behavior.warnings) or "-"),
        )


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
