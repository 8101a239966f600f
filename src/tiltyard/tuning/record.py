"""`study.json`: all that a study knows, and the order of its trials."""

from collections.abc import Iterable
from enum import StrEnum
from statistics import fmean
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from tiltyard.settings.load import load_settings
from tiltyard.settings.run import RunSettings
from tiltyard.tuning.space import Dimension, with_values

LEADERS = 3  # that are trained again on fresh seeds


class Score(NamedTuple):
    """Returns of different lessons do not compare, so the lessons count first."""

    lessons: float  # passed, over all curricula
    value: float  # a mean return, or the share of the points in a match


class State(StrEnum):
    OPEN = "open"
    FINISHED = "finished"
    PRUNED = "pruned"
    FAILED = "failed"


class Trial(BaseModel):
    number: int
    values: dict[str, Any] = {}  # by the name of the dimension
    state: State = State.OPEN
    curve: dict[int, Score] = {}  # by the tenths of its steps that were done
    score: Score | None = None  # when it ended
    seconds: float = 0
    failure: str | None = None
    reruns: dict[int, Score | None] = {}  # on each fresh seed; None where it failed

    @property
    def fresh_score(self) -> Score | None:
        scores = [score for score in self.reruns.values() if score]
        return Score(*map(fmean, zip(*scores, strict=True))) if scores else None


class StudyRecord(BaseModel):
    format_version: Literal[1] = 1
    config: dict[str, Any]  # with the flags in it
    seed: int
    trials_wanted: int = 20
    reruns_wanted: int = 3
    prunes: bool = True
    games: int = 100  # of a match
    behavior: str | None = None  # the only one that is tuned and judged
    opponent: str | None = None  # the user's model
    # These are known once the game has connected.
    behaviors: dict[str, Any] = {}  # the settings of those that it showed, with auto's choices
    space: list[Dimension] = []
    plays_matches: bool = False
    search_opponent: int | None = None  # the number of a trial
    rerun_opponent: int | None = None
    trials: list[Trial] = []

    @property
    def settings(self) -> RunSettings:
        """The user's own, which are those of the first trial."""
        listed = self.config.get("behaviors", {}) | self.behaviors
        return load_settings(self.config | {"behaviors": listed}, {}, quietly=True)

    def settings_of(self, trial: Trial) -> RunSettings:
        return with_values(self.settings, trial.values if trial.number else {})

    @property
    def ended(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state is not State.OPEN]

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state is State.FINISHED]

    def standing(self, trial: Trial) -> tuple[Any, ...]:
        """In the search. Higher is better.

        A pruned trial comes just after every finished one that was ahead of it at that time.
        """
        if trial.score is None:
            return (0,)
        if trial.state is State.FINISHED:
            return 1, trial.score, 1
        tenth = max(trial.curve)
        ahead = (t.score for t in self.finished if t.curve.get(tenth, trial.score) > trial.score)
        return 1, min(filter(None, ahead), default=trial.score), 0, tenth, trial.score

    @property
    def leaders(self) -> list[Trial]:
        """By their scores in the search, the best first. In a tie, the earlier one."""
        return sorted(self.finished, key=self.standing, reverse=True)[:LEADERS]

    @property
    def ranking(self) -> list[Trial]:
        """The best first. Once all leaders have had fresh seeds, only those decide between them."""
        by_search = sorted(self.ended, key=self.standing, reverse=True)
        if not all(leader.reruns for leader in self.leaders):
            return by_search
        return sorted(by_search, key=_on_fresh_seeds, reverse=True)

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranking if trial.state is State.FINISHED), None)


def ranks(keys: Iterable[Any]) -> dict[Any, float]:
    """From 0 for the lowest. Equal keys share a rank."""
    return {key: rank for rank, key in enumerate(sorted(set(keys)))}


def _on_fresh_seeds(trial: Trial) -> tuple[bool, float, Score]:
    """One that fails on some seeds comes after those that do not."""
    reliability = fmean(map(bool, trial.reruns.values())) if trial.reruns else 0
    return bool(trial.reruns), reliability, trial.fresh_score or Score(0, 0)
