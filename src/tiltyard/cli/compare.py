"""`tiltyard compare`."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tiltyard.cli.main import parser_of, show, warn_on_stderr
from tiltyard.cli.tables import aligned, filled_columns, with_interval
from tiltyard.errors import TiltyardError
from tiltyard.evaluation.comparison import Experiment, compare
from tiltyard.evaluation.estimates import Estimate
from tiltyard.metrics.console import duration, one_line
from tiltyard.metrics.overview import lesson_in_words

FORMAT_VERSION = 1

_HEADINGS = ("Run", "Seeds", "Steps", "Time", "Final reward", "Best reward", "ELO", "Lesson")
_UNEVEN = 0.9  # the shortest seed's steps, over the longest's


def run(words: Sequence[str]) -> None:
    parser = parser_of("compare")
    parser.epilog = "Runs named ID-0, ID-1 and so on are one row, if their configs agree."
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="A run folder, or a folder of runs.")
    add("--json", action="store_true", help="Print the same for a program to read.")
    add("--debug", action="store_true", help="Show tracebacks.")
    typed = parser.parse_args(words)
    warn_on_stderr(typed.debug)

    compared = compare([run.expanduser() for run in typed.runs])
    if typed.json:
        behaviors = {name: [*map(_as_data, each)] for name, each in compared.items()}
        show(json.dumps({"format_version": FORMAT_VERSION, "behaviors": behaviors}, indent=2))
    else:
        show(_as_text(compared))


def show_after_training(runs: Sequence[Path]) -> None:
    """The runs are saved by now, so nothing here may make the command fail."""
    try:
        show(f"\n{_as_text(compare(runs))}")
    except (TiltyardError, OSError) as error:
        logging.getLogger(__name__).warning("The runs cannot be compared. %s", error)


def _as_data(experiment: Experiment) -> dict[str, Any]:
    data = {"name": experiment.label, "steps": experiment.steps, "seconds": experiment.seconds}
    for key in ("final_reward", "best_reward", "elo"):
        estimate = getattr(experiment, key)
        data |= {key: estimate and estimate.mean, f"{key}_interval": estimate and estimate.interval}
    runs = [
        run._asdict()
        | {"path": str(run.path), "lessons": {n: each.number for n, each in run.lessons.items()}}
        for run in experiment.runs
    ]
    return data | {"settings": experiment.settings, "runs": runs}


def _as_text(compared: Mapping[str, Sequence[Experiment]]) -> str:
    sections = []
    for behavior, experiments in compared.items():
        results = aligned(filled_columns([_HEADINGS, *map(_row, experiments)]))
        blocks = [[one_line(behavior), *results], _settings(experiments), [*_notes(experiments)]]
        sections.append("\n\n  ".join("\n  ".join(lines) for lines in blocks if lines))
    return "\n\n".join(sections)


def _row(experiment: Experiment) -> tuple[str | None, ...]:
    def in_words(estimate: Estimate | None, form: str = ".3f") -> str | None:
        return with_interval(estimate.mean, estimate.interval, form) if estimate else None

    lessons = (", ".join(map(lesson_in_words, run.lessons.values())) for run in experiment.runs)
    return (
        one_line(experiment.label),
        str(len(experiment.runs)),
        f"{experiment.steps:,}",
        None if experiment.seconds is None else duration(experiment.seconds),
        in_words(experiment.final_reward),
        in_words(experiment.best_reward),
        in_words(experiment.elo, ".0f"),
        one_line(" / ".join(dict.fromkeys(lessons))),
    )


def _settings(experiments: Sequence[Experiment]) -> list[str]:
    known = {each.label: each.settings for each in experiments if each.settings is not None}
    if len(known) < 2:
        return []
    if not (keys := [*next(iter(known.values()))]):
        return ["Their settings are the same, apart from seeds, names and ports."]
    rows = [[one_line(label), *map(_shown, each.values())] for label, each in known.items()]
    by_run = aligned([["Run", *keys], *rows])
    by_key = aligned([*zip(["Setting", *keys], *rows, strict=True)])
    return min(by_key, by_run, key=lambda lines: max(map(len, lines)))


def _shown(value: object) -> str:
    if value is None:
        return "-"
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _notes(experiments: Sequence[Experiment]) -> Iterator[str]:
    if any(len(each.runs) > 1 for each in experiments):
        yield "A row of several seeds has their mean, and its 95% interval in brackets."
    for each in experiments:
        steps, label = sorted(run.steps for run in each.runs), one_line(each.label)
        if steps[0] < _UNEVEN * steps[-1]:
            yield f"The seeds of {label} are uneven: they have {steps[0]:,} to {steps[-1]:,} steps."
        for run in each.runs:
            if run.final_reward is None:
                yield f"{one_line(run.path.name)} has recorded no reward."
    if any(each.elo for each in experiments):
        yield "ELOs of two runs do not compare. Use `tiltyard eval RUN --opponent OTHER_RUN`."
