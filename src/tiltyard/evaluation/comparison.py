"""How well runs did, from their folders alone. Seeds of one experiment are taken together."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from tiltyard.checkpoints.progress import BehaviorRecord, LessonRecord
from tiltyard.errors import SettingsError
from tiltyard.evaluation.curves import Curve, changes_in, is_lesson, read_statistics
from tiltyard.evaluation.differences import Settings, differences, flat_settings, shared_by
from tiltyard.evaluation.estimates import Estimate, estimate
from tiltyard.evaluation.runs import labelled_behaviors, saved_settings
from tiltyard.evaluation.status import status_of
from tiltyard.metrics import tags
from tiltyard.specs import Array

logger = logging.getLogger(__name__)

_LATE = 0.9  # of a run's steps; a single summary would be too noisy for its final reward


class RunResult(NamedTuple):
    """Of one behaviour in one run. Rewards include the group's, and are of the last lesson."""

    path: Path
    steps: int
    seconds: float | None  # until the last summary
    final_reward: float | None
    best_reward: float | None
    elo: float | None
    lessons: dict[str, LessonRecord]


class Experiment(NamedTuple):
    label: str
    runs: list[RunResult]  # one for each seed
    settings: dict[str, Any] | None  # those that differ from another's; None if they are unknown

    @property
    def steps(self) -> int:
        return round(fmean(run.steps for run in self.runs))

    @property
    def seconds(self) -> float | None:
        seconds = _over_seeds(run.seconds for run in self.runs)
        return seconds.mean if seconds else None

    @property
    def final_reward(self) -> Estimate | None:
        return _over_seeds(run.final_reward for run in self.runs)

    @property
    def best_reward(self) -> Estimate | None:
        return _over_seeds(run.best_reward for run in self.runs)

    @property
    def elo(self) -> Estimate | None:
        return _over_seeds(run.elo for run in self.runs)


def compare(paths: Sequence[Path]) -> dict[str, list[Experiment]]:
    """By behaviour, in the order of `paths`."""
    behaviors: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for directory, label in labelled_behaviors(paths).items():
        behaviors[unquote(directory.name)][label].append(directory)
    compared = {}
    for name, experiments in sorted(behaviors.items()):
        known = {label: s for label, seeds in experiments.items() if (s := _settings(seeds, name))}
        differing = dict(zip(known, differences([*known.values()]), strict=True))
        compared[name] = [
            Experiment(label, [*map(result_of, seeds)], differing.get(label))
            for label, seeds in experiments.items()
        ]
    return compared


def result_of(directory: Path) -> RunResult:
    """`directory` is a behaviour's folder in a run."""
    run, statistics = directory.parent, read_statistics(directory)
    record = status_of(run).record
    names = directory.name, unquote(directory.name)  # mlagents-learn does not escape a name
    behavior = next(filter(None, map(record.behaviors.get, names)), BehaviorRecord(step=0))
    final, best = behavior.reward, None  # all that is known before the first summary
    if own := statistics.get(tags.CUMULATIVE_REWARD):
        steps, rewards = _last_lesson(own, statistics)
        final, best = float(rewards[steps >= _LATE * steps[-1]].mean()), float(rewards.max())
    return RunResult(
        run,
        max([behavior.step, *(int(curve.steps[-1]) for curve in statistics.values())]),
        max((float(curve.seconds[-1]) for curve in statistics.values()), default=None),
        final,
        best,
        behavior.elo,
        record.lessons,
    )


def _last_lesson(own: Curve, statistics: dict[str, Curve]) -> tuple[Array, Array]:
    """The steps and whole rewards since the last change of lesson, or else the very last."""
    rewards = own.values
    if group := statistics.get(tags.GROUP_CUMULATIVE_REWARD):
        rewards = rewards + np.interp(own.steps, group.steps, group.values)
    lessons = (curve for tag, curve in statistics.items() if is_lesson(tag))
    changed = max((step for each in lessons for step in each.steps[changes_in(each)]), default=-1)
    # The first summary of a lesson has episodes of the one before.
    counts = (own.steps > changed) | (own.steps == own.steps[-1])
    return own.steps[counts], rewards[counts]


def _settings(directories: Sequence[Path], behavior: str) -> Settings | None:
    try:
        return shared_by([flat_settings(saved_settings(d.parent), behavior) for d in directories])
    except SettingsError as error:
        logger.warning("The settings of %s are not compared. %s", directories[0].parent, error)
        return None


def _over_seeds(values: Iterable[float | None]) -> Estimate | None:
    known = [value for value in values if value is not None]
    return estimate(known) if known else None
