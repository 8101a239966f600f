"""Reading a behaviour's curves from TensorBoard's event files."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tiltyard.checkpoints import layout
from tiltyard.metrics import tags
from tiltyard.metrics.writers import read_events
from tiltyard.specs import Array

# A row of stats.csv whose third cell, Is Training, is 0. A spreadsheet may change the separator.
_IDLE_ROW = re.compile(rb'^"?(\d+)"?([,;\t])(?:"[^"]*"|(?:(?!\2).)*)\2"?0"?(?:\2|\r?$)', re.M)

QUANTITIES = {
    tags.CUMULATIVE_REWARD: "Mean reward",
    tags.GROUP_CUMULATIVE_REWARD: "Mean group reward",
    tags.ELO: "ELO",
}


class Curve(NamedTuple):
    steps: Array
    seconds: Array  # of training, without the pauses before resumes
    values: Array


class Subject(NamedTuple):
    behavior: str
    tag: str


class _Scalar(NamedTuple):
    step: int
    seconds: float
    tag: str
    value: float


def read_curves(directory: Path) -> dict[Subject, Curve]:
    """The rewards and the rating of the behaviour that has this folder."""
    results = results_among(read_statistics(directory))
    return {Subject(directory.name, tag): curve for tag, curve in results.items()}


def results_among(statistics: Mapping[str, Curve]) -> dict[str, Curve]:
    """Those of `QUANTITIES`, but for a group reward that never came."""
    return {
        tag: statistics[tag]
        for tag in QUANTITIES
        if tag in statistics
        and (tag != tags.GROUP_CUMULATIVE_REWARD or statistics[tag].values.any())
    }


def is_lesson(tag: str) -> bool:
    return tag.startswith(tags.lesson_number(""))


def changes_in(curve: Curve) -> Array:
    """The indices of the points that differ from the one before."""
    return np.flatnonzero(np.diff(curve.values)) + 1


def read_statistics(directory: Path) -> dict[str, Curve]:
    """Each start of a run has a file. A resume replaces what was recorded beyond its checkpoint."""
    history: list[_Scalar] = []
    for _, scalars in sorted(_training_starts(directory)):
        if scalars:
            history = [scalar for scalar in history if scalar.step < scalars[0].step]
            before = history[-1].seconds if history else 0.0
            history += [scalar._replace(seconds=before + scalar.seconds) for scalar in scalars]
    points = defaultdict(list)
    for scalar in history:
        if math.isfinite(scalar.value):
            points[scalar.tag].append((scalar.step, scalar.seconds, scalar.value))
    return {tag: Curve(*np.array(each).T) for tag, each in points.items()}


def _training_starts(directory: Path) -> list[tuple[float, list[_Scalar]]]:
    """Each event file, without the summaries of inference."""
    files = {file: _read_file(file) for file in layout.event_files(directory)}
    learning = [f for f, (_, each) in files.items() if any("Losses/" in s.tag for s in each)]
    in_table = set()
    with suppress(OSError):
        in_table = {int(n) for n, _ in _IDLE_ROW.findall((directory / layout.STATS).read_bytes())}
    starts = []
    for file, (begun, scalars) in files.items():
        marks = {s.step: s.value for s in scalars if s.tag == tags.IS_TRAINING}
        idle = in_table if file.suffix == ".tiltyard" else {n for n in marks if not marks[n]}
        # Later releases of mlagents-learn leave no mark, but inference has no losses.
        if file.suffix == ".tiltyard" or marks or file in learning or not learning:
            starts.append((begun, [scalar for scalar in scalars if scalar.step not in idle]))
    return starts


def _read_file(path: Path) -> tuple[float, list[_Scalar]]:
    """When it was begun, and its scalars."""
    events = [event for event, _ in read_events(path.read_bytes())]
    begun = events[0].wall_time if events else 0.0
    return begun, [
        _Scalar(event.step, event.wall_time - begun, value.tag, value.simple_value)
        for event in events
        for value in event.summary.value
        if value.HasField("simple_value")
    ]
