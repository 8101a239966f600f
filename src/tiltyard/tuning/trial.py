"""Training with one set of values and scoring it, and what that tells the study meanwhile."""

import logging
import traceback
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from tiltyard.checkpoints import layout
from tiltyard.errors import CheckpointError, GameError, TiltyardError, TrainingError
from tiltyard.evaluation.match import play_match
from tiltyard.launch.collector_process import Pipe
from tiltyard.launch.pools import collector_count
from tiltyard.launch.run import Hooks, Training
from tiltyard.launch.shared_game import GameAddress
from tiltyard.metrics.console import Progress
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.run import RunSettings
from tiltyard.tuning.record import Score

if TYPE_CHECKING:
    from tiltyard.runtime.behavior import BehaviorTrainer
    from tiltyard.runtime.episode_stats import RecentReturns

_LATE_SHARE = 0.2  # of max_steps
_FEWEST_EPISODES = 10
_LATEST_ARRIVAL = 0.1  # of the others' steps; a chosen behaviour that is later counts as absent
_MATCH_TENTH = 5  # a match costs games, so a trial plays only one before its end


@dataclass(frozen=True)
class Job:
    settings: RunSettings
    cores: int | None  # its share of the machine, if it must share it
    behavior: str | None  # the only one that is judged
    opponent: Path | None  # under self-play without one, it plays itself
    games: int
    may_be_pruned: bool
    shared_game: GameAddress | None = None


@dataclass(frozen=True)
class Connected:
    """The behaviours that the game has shown, with the trainers that auto chose."""

    behaviors: dict[str, BehaviorSettings]
    plays_matches: bool


@dataclass(frozen=True)
class Report:
    """The trial waits for an answer, which is True to go on."""

    tenth: int
    score: Score


@dataclass(frozen=True)
class Outcome:
    score: Score | None = None
    failure: str | None = None
    blames_setup: bool = False  # the game or the machine failed, whatever the values were


Message = Connected | Progress | Report | logging.LogRecord | Outcome


def run_trial(job: Job, pipe: Pipe) -> Outcome:
    try:
        return Outcome(_Trial(job, pipe).run())
    except TiltyardError as error:
        is_setup = isinstance(error, GameError | CheckpointError)
        return Outcome(failure=str(error), blames_setup=is_setup)
    except Exception as error:
        details = f"\n{traceback.format_exc()}" if job.settings.debug else ""
        return Outcome(failure=f"{type(error).__name__}: {error}{details}")
    finally:  # it may be gigabytes, and no trial is resumed
        for replay in job.settings.checkpoint_settings.run_folder.glob(f"*/{layout.REPLAY}"):
            replay.unlink()


class LateReturn:
    """One behaviour's mean return over the last fifth of max_steps, within the present lesson."""

    def __init__(self, max_steps: int) -> None:
        self._span = _LATE_SHARE * max_steps
        self._episodes: deque[tuple[int, float]] = deque()  # when each ended, and its return
        self._source: RecentReturns | None = None
        self._seen = 0

    def follow(self, returns: "RecentReturns", step: int) -> None:
        if returns is not self._source:  # each lesson has its own
            self._source, self._seen = returns, 0
            self._episodes.clear()
        if new := returns.count - self._seen:
            self._seen = returns.count
            self._episodes.extend((step, total) for total in list(returns.totals)[-new:])
        while len(self._episodes) > _FEWEST_EPISODES and self._episodes[0][0] < step - self._span:
            self._episodes.popleft()

    @property
    def mean(self) -> float | None:
        return fmean(total for _, total in self._episodes) if self._episodes else None


class _Trial:
    def __init__(self, job: Job, pipe: Pipe) -> None:
        self._job = job
        self._pipe = pipe
        self._settings = _within(job.settings, job.cores) if job.cores else job.settings
        shared_game = job.shared_game.open if job.shared_game else None
        self._training = Training(self._settings, Hooks(self._watch, shared_game=shared_game))
        self._returns: dict[str, LateReturn] = {}
        self._score: Score | None = None  # of the latest lesson in which all have ended an episode
        self._lessons = 0
        self._percent = 0
        self._plays_matches = self._is_match_due = self._is_pruned = False

    def run(self) -> Score:
        with closing(self._training) as training:
            training.train(None)
            if self._is_match_due:
                training.end_session(goes_on=True)  # the match needs the game
                self._is_match_due, score = False, self._play_match()
                if not self._may_go_on(_MATCH_TENTH, score):
                    return score
                training.train(None)
            if not self._is_pruned:
                self._advance(self._follow(), 100)
        if self._plays_matches:
            return self._play_match()
        if self._score is None:
            silent = [repr(name) for name, late in self._returns.items() if late.mean is None]
            raise TrainingError(
                f"Too few episodes of {' and '.join(silent) or 'the game'} ended to give a score. "
                "Raise --max-steps, give the episodes a limit, or judge another --behavior."
            )
        return self._score

    def _watch(self) -> bool:
        """The run asks this after every report of a collector. True stops it."""
        is_over = self._is_pruned or self._is_match_due
        if not is_over and self._training.is_open and (judged := self._follow()):
            done = fmean(min(t.stats.step / max(t.settings.max_steps, 1), 1) for t in judged)
            is_awaited = self._job.behavior not in (None, *self._returns) and done < _LATEST_ARRIVAL
            if (percent := int(100 * done)) > self._percent and not is_awaited:
                self._advance(judged, percent)
        return self._is_pruned or self._is_match_due

    def _follow(self) -> list["BehaviorTrainer"]:
        """Return the behaviours that count. Until the chosen one appears, all of them do."""
        trainers = self._training.session.coordinator.trainers
        if (chosen := self._job.behavior) and chosen in trainers:
            trainers = {chosen: trainers[chosen]}
            self._returns = {name: late for name, late in self._returns.items() if name == chosen}
        for name, trainer in trainers.items():
            if name not in self._returns:
                self._returns[name] = LateReturn(trainer.settings.max_steps)
            self._returns[name].follow(trainer.stats.returns, trainer.stats.step)
        return list(trainers.values())

    def _advance(self, judged: list["BehaviorTrainer"], percent: int) -> None:
        coordinator = self._training.session.coordinator
        before, self._percent = self._percent, percent
        self._lessons = sum(coordinator.lessons.values())
        if not before:
            has_rivals = any(trainer.self_play for trainer in judged)
            self._plays_matches = has_rivals or self._job.opponent is not None
            shown = {name: coordinator.settings.behaviors[name] for name in coordinator.trainers}
            self._pipe.send(Connected(shown, self._plays_matches))
        means = [mean for late in self._returns.values() if (mean := late.mean) is not None]
        if len(means) == len(judged) and not self._plays_matches:
            self._score = Score(self._lessons, fmean(means))
        steps = sum(trainer.settings.max_steps for trainer in judged)
        self._pipe.send(Progress(steps * percent // 100, steps, self._score and self._score.value))
        for tenth in range(before // 10 + 1, min(percent // 10, 9) + 1):
            if self._plays_matches:
                self._is_match_due |= tenth == _MATCH_TENTH and self._job.may_be_pruned
            elif self._score and not self._is_pruned:
                self._is_pruned = not self._may_go_on(tenth, self._score)

    def _may_go_on(self, tenth: int, score: Score) -> bool:
        self._pipe.send(Report(tenth, score))
        return bool(self._pipe.recv())

    def _play_match(self) -> Score:
        job, settings = self._job, self._settings
        run = settings.checkpoint_settings.run_folder
        flags = settings.env_settings.model_dump(exclude_unset=True)
        flags |= settings.engine_settings.model_dump(exclude_unset=True)
        networks = (each.network_settings for each in settings.behaviors_by_place.values())
        encoders = [network.encoder for network in networks if network.encoder]
        with ExitStack() as stack:
            game = job.shared_game
            pool = stack.enter_context(closing(game.open({}))) if game else None
            result = play_match(
                run, job.opponent or run, flags, job.games, encoders=encoders, pool=pool
            )
        return Score(self._lessons, result.score)


def _within(settings: RunSettings, cores: int) -> RunSettings:
    """Left to itself, each run would size itself for the whole machine."""
    env, computing = settings.env_settings, settings.torch_settings
    learners = settings.distributed_settings.num_learners or 1
    return settings.replace(
        env_settings=env.replace(num_collectors=collector_count(env, cores)),
        torch_settings=computing.replace(threads=computing.threads or max(cores // learners, 1)),
    )
