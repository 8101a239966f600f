"""A study in words and files: its lines in the log, `trials.csv` and `best.yaml`."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

import yaml

from tiltyard.files import write_file
from tiltyard.metrics.console import one_line
from tiltyard.metrics.writers import as_text_cell
from tiltyard.tuning.folder import BEST, TABLE, StudyFolder
from tiltyard.tuning.record import Score, StudyRecord, Trial
from tiltyard.tuning.space import Dimension

_SECTIONS = ("behaviors.", "hyperparameters.", "network_settings.", "reward_signals.extrinsic.")
# These say where one command ran, and the next may run elsewhere.
_NOT_IN_BEST = {
    "checkpoint_settings": ("run_id",),
    "env_settings": ("seed",),
    "distributed_settings": ("ray_address",),
}


def label(name: str) -> str:
    """A setting's name without the sections that go without saying."""
    for section in _SECTIONS:
        name = name.replace(section, "", 1)
    return one_line(name)


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return one_line(value if isinstance(value, str) else json.dumps(value))


def in_words(trial: Trial) -> str:
    if not trial.number:
        return " with your own config"
    return " with " + ", ".join(f"{label(n)} {shown(value)}" for n, value in trial.values.items())


def space_in_words(space: Sequence[Dimension]) -> str:
    lines = ["The search varies these settings:"]
    for each in space:
        ends = (shown(each.value_at(end)) for end in (each.low, each.high))
        values = ", ".join(map(shown, each.choices)) or " to ".join(ends)
        lines.append(f"{one_line(each.name)}: {values}")
    return "\n  ".join(lines)


def ending(record: StudyRecord, name: str, score: Score, is_pruned: bool) -> str:
    how = "was pruned at" if is_pruned else "ended with"
    best = f", and trial {record.best.number} leads" if record.best else ""
    done = f"Done: {len(record.ended)} of {record.trials_wanted}{best}."
    return f"{name} {how} {score_in_words(record, score)}. {done}"


def write_best(folder: StudyFolder, record: StudyRecord) -> None:
    if not (best := record.best):
        return
    config = record.settings_of(best).as_given()
    for section, keys in _NOT_IN_BEST.items():
        config[section] = {k: v for k, v in config.get(section, {}).items() if k not in keys}
    fresh = best.fresh_score
    score = score_in_words(record, fresh or best.score)
    head = (
        f"# Trial {best.number} of `tiltyard tune`, which scored {score} "
        f"{'on fresh seeds' if fresh else 'on one seed'}.\n"
        "# max_steps is the length of a trial. Raise it to train for longer.\n"
    )
    text = yaml.safe_dump({k: v for k, v in config.items() if v}, sort_keys=False)
    write_file(folder.path / BEST, (head + text).encode())


def write_table(folder: StudyFolder, record: StudyRecord) -> None:
    """Every trial that has ended, the best first."""
    heads = ["Trial", "State", "Score", "Lessons", "Fresh score", "Fresh lessons", "Seconds"]
    rows: list[list[Any]] = [[*heads, *(each.name for each in record.space), "Failure"]]
    for trial in record.ranking:
        scores = [*_cells(trial.score), *_cells(trial.fresh_score)]
        values = [trial.values[each.name] for each in record.space]
        cells = [value if type(value) in (int, float) else shown(value) for value in values]
        failure = one_line(trial.failure or "")
        rows.append([trial.number, trial.state, *scores, round(trial.seconds, 1), *cells, failure])
    text = io.StringIO()
    for row in rows:
        csv.writer(text).writerow(as_text_cell(c) if isinstance(c, str) else c for c in row)
    write_file(folder.path / TABLE, text.getvalue().encode("utf-8-sig"))


def _cells(score: Score | None) -> tuple[float | None, float | None]:
    return (round(score.value, 6), round(score.lessons, 3)) if score else (None, None)


def score_in_words(record: StudyRecord, score: Score | None) -> str:
    if score is None:
        return "-"
    parameters = record.config.get("environment_parameters", {}).values()
    if any(len(parameter["curriculum"]) > 1 for parameter in parameters):
        return f"{score.value:.3f} after {score.lessons:.3g} lessons"
    return f"{score.value:.3f}"
