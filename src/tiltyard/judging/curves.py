"""Reward curves from TensorBoard's event files, whether ours or those of mlagents-learn."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tiltyard.checkpoints import layout
from tiltyard.errors import CheckpointError
from tiltyard.metrics import tags
from tiltyard.specs import Array

logger = logging.getLogger(__name__)

_EVENTS = "events.out.tfevents.*"
_SEEDED = re.compile(r"(.+)-\d+")


class Curve(NamedTuple):
    steps: Array
    seconds: Array  # of training, without the pauses before resumes
    rewards: Array


class Subject(NamedTuple):
    behavior: str
    is_group_reward: bool


class _Scalar(NamedTuple):
    step: int
    seconds: float
    tag: str
    value: float


Curves = dict[Subject, dict[str, list[Curve]]]  # then by label, with a curve for each seed


def gather_curves(paths: Sequence[Path]) -> Curves:
    directories = list(dict.fromkeys(d for path in paths for d in _behavior_dirs(path)))
    labels = _labels([directory.parent for directory in directories])
    curves: Curves = defaultdict(lambda: defaultdict(list))
    empty = []
    for directory in directories:
        found = read_curves(directory)
        for subject, curve in found.items():
            curves[subject][labels[directory.parent]].append(curve)
        if not found:
            empty.append(str(directory))
    if empty:
        lack = f"No reward is recorded in {', '.join(empty)}."
        if not curves:
            raise CheckpointError(
                f"{lack} A run records one every `summary_freq` steps, if episodes have ended."
            )
        logger.warning("%s", lack)
    return curves


def read_curves(directory: Path) -> dict[Subject, Curve]:
    """Each start of a run has a file. A resume replaces what was recorded beyond its checkpoint."""
    history: list[_Scalar] = []
    for _, scalars in sorted(map(_read_file, directory.glob(_EVENTS))):
        if scalars:
            history = [scalar for scalar in history if scalar.step < scalars[0].step]
            before = history[-1].seconds if history else 0.0
            history += [scalar._replace(seconds=before + scalar.seconds) for scalar in scalars]
    curves = {}
    for tag, of_group in ((tags.CUMULATIVE_REWARD, False), (tags.GROUP_CUMULATIVE_REWARD, True)):
        points = [
            (scalar.step, scalar.seconds, scalar.value)
            for scalar in history
            if scalar.tag == tag and math.isfinite(scalar.value)
        ]
        if points and not (of_group and all(value == 0 for *_, value in points)):
            curves[Subject(directory.name, of_group)] = Curve(*np.array(points).T)
    return curves


def _read_file(path: Path) -> tuple[float, list[_Scalar]]:
    """When it was begun, and its scalars. The loader stops quietly at a torn record."""
    events = list(LegacyEventFileLoader(str(path)).Load())
    begun = events[0].wall_time if events else 0.0
    return begun, [
        _Scalar(event.step, event.wall_time - begun, value.tag, value.simple_value)
        for event in events
        for value in event.summary.value
        if value.HasField("simple_value")
    ]


def _behavior_dirs(path: Path) -> list[Path]:
    """All below `path`. If it does not exist, it may be the id that --num-runs was given."""
    path = path.resolve()
    roots = [path] if path.exists() else [p for p in path.parent.glob("*") if _family(p) == path]
    files = [file for root in roots for file in root.rglob(_EVENTS)]
    found = {f.parent for f in files if layout.LOGS not in f.relative_to(path.parent).parts}
    if not found:
        fault = "holds no TensorBoard events" if roots else "does not exist"
        raise CheckpointError(f"{path} {fault}. Give a run's folder, such as results/RUN_ID.")
    return sorted(found)


def _family(run: Path) -> Path:
    """Seeds count from 0. Without a run ID-0, ID-1 and ID-2 are more likely two experiments."""
    seeded = _SEEDED.fullmatch(run.name)
    if seeded and run.with_name(f"{seeded[1]}-0").is_dir():
        return run.with_name(seeded[1])
    return run


def _labels(runs: Sequence[Path]) -> dict[Path, str]:
    """The seeds of one family share a label. It has as much of the path as tells it from others."""
    seeds = Counter(_family(run) for run in set(runs) if _family(run) != run)
    named = {
        run: run.with_name(f"{_family(run).name}-*")
        if _family(run) != run and seeds[_family(run)] > 1
        else run
        for run in runs
    }
    names = set(named.values())

    def shortest(name: Path) -> str:
        depth = 1
        while any(other.parts[-depth:] == name.parts[-depth:] for other in names - {name}):
            depth += 1
        return "/".join(name.parts[-depth:])

    return {run: shortest(name) for run, name in named.items()}
