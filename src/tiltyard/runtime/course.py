"""One behaviour's way through a run, from its first weights to its final model."""

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter

import numpy as np

from tiltyard.checkpoints import layout
from tiltyard.curriculum.lessons import Standing
from tiltyard.experience.rollout import Rollout
from tiltyard.metrics import timers
from tiltyard.runtime.admission import Admission
from tiltyard.runtime.learner_state import checkpoint_of
from tiltyard.runtime.run import Run
from tiltyard.runtime.scorekeeper import Scorekeeper, next_multiple
from tiltyard.runtime.self_play import SelfPlay
from tiltyard.runtime.weights import write_weights
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.hyperparameters import TrainerType
from tiltyard.specs import Array

logger = logging.getLogger(__name__)


class Course:
    def __init__(self, name: str, admission: Admission, run: Run) -> None:
        self.settings = settings = admission.settings
        self.leader = admission.leader
        setup = self.leader.learner.setup
        step = setup.first_step
        self.score = Scorekeeper(
            name, settings, step, setup.statistics, run.reporter, lambda: run.curriculum.lessons
        )
        self.self_play: SelfPlay | None = None
        if settings.self_play:
            self.self_play = SelfPlay(settings.self_play, run.league, self.leader, step)
            if admission.resumed:
                self.self_play.resume(
                    admission.resumed, with_snapshots=not run.settings.checkpoint_settings.inference
                )
        self.pause_step: int | None = None  # where the caller wants the run back
        self._name = name
        self._run = run
        self._saver = admission.saver
        self._backlog: deque[Rollout] = deque()
        self._inference = run.settings.checkpoint_settings.inference
        self._has_noted_groups = settings.trainer_type is TrainerType.POCA
        self._is_good_enough = False
        self._oldest_version = 0  # of the weights whose experience still counts
        self._next_checkpoint = next_multiple(step, settings.checkpoint_interval)
        directory = run.folder.behavior_dir(name)
        # It only acts, in the folder of a run whose records must stay.
        self.is_guest = self._inference and bool(layout.checkpoint_files(directory))
        if self.is_guest and not admission.resumed:
            directory /= "inference"
        run.reporter.start_behavior(name, directory, settings, step)

    @property
    def is_finished(self) -> bool:
        is_over = self.score.step > self.settings.max_steps or self._is_good_enough
        return is_over and not self._inference

    @property
    def wants_pause(self) -> bool:
        return self.pause_step is not None and self.score.step >= self.pause_step

    @property
    def is_training(self) -> bool:
        return not self._inference and not self.is_finished

    @property
    def standing(self) -> Standing:
        step = self.score.step
        elo = self.self_play.elo if self.self_play else None
        return Standing(step, step / max(self.settings.max_steps, 1), elo)

    def quota(self) -> int:
        """Steps until something is due."""
        step = self.score.step
        dues = [self.score.next_summary - step]
        if self.pause_step is not None and not self.wants_pause:
            dues.append(self.pause_step - step)
        if self.is_training:
            dues += [
                self.leader.learner.algorithm.steps_until_update(step),
                self._next_checkpoint - step,
                self.settings.max_steps + 1 - step,
            ]
        return max(min(dues), 1)

    @property
    def backlog(self) -> int:
        """Steps that wait for a later update."""
        return sum(rollout.steps for rollout in self._backlog)

    def receive(self, rollout: Rollout) -> None:
        if self._oldest_version:
            rollout = rollout.select(rollout.oldest_versions >= self._oldest_version)
        if rollout.steps:
            self._backlog.append(rollout)
        self.feed()

    def receive_ghosts(self, trajectories: Array) -> None:
        self.score.count_lengths(trajectories)
        if self.self_play:
            self.self_play.ladder.ghost_steps += int(trajectories["steps"].sum())

    def feed(self) -> None:
        """APPO's players may be several buffers ahead, yet each update takes just one."""
        while self._backlog:
            is_paced = self.settings.trainer_type is TrainerType.APPO and self.is_training
            if is_paced and self.update_is_due:
                return
            rollout = self._backlog.popleft()
            if is_paced:
                steps = rollout.trajectories["steps"]
                wanted = self.leader.learner.algorithm.steps_until_update(self.score.step)
                fits = np.cumsum(steps) - steps < wanted
                if not fits.all():
                    self._backlog.appendleft(rollout.select(~fits))
                    rollout = rollout.select(fits)
            self._absorb(rollout)

    def _absorb(self, rollout: Rollout) -> None:
        training = self.is_training
        if self.self_play:
            self.self_play.rate(rollout)
        self.score.count(rollout, training)
        episodes = rollout.episodes
        self._run.curriculum.record_returns(
            self._name, episodes["episode_reward"], episodes["episode_group_reward"]
        )
        if training:
            self.leader.absorb(rollout)
            self._stop_if_good_enough()
        if not self._has_noted_groups and rollout.trajectories["episode_group_reward"].any():
            self._has_noted_groups = True
            logger.warning(
                "%r gets group rewards. %s adds them to each agent's own reward; trainer_type "
                "poca is made for groups.",
                self._name,
                self.settings.trainer_type.upper(),
            )

    @property
    def update_is_due(self) -> bool:
        return (
            self.is_training
            and self.leader.learner.algorithm.steps_until_update(self.score.step) <= 0
        )

    @property
    def checkpoint_is_due(self) -> bool:
        return self.is_training and self.score.step >= self._next_checkpoint

    def save(self, with_model: bool, final: bool = False) -> None:
        if self._inference:
            return
        started, step = perf_counter(), self.score.step
        checkpoint = checkpoint_of(self.leader, step, self._run.curriculum.lessons)
        if self.self_play:
            state = checkpoint.state | {"league": self.self_play.state()}
            checkpoint = replace(checkpoint, state=state, elo=self.self_play.elo)
        if with_model:
            self._next_checkpoint = next_multiple(step, self.settings.checkpoint_interval)
            self._saver.save_with_model(checkpoint, self.score.form.mean_reward, final)
        else:
            self._saver.save_resumable(checkpoint)
        self._saver.save_best()
        self._run.timers.add(timers.CHECKPOINT, perf_counter() - started)

    def save_replay(self) -> None:
        if not self._inference:
            started = perf_counter()
            self._saver.save_replay()
            self._run.timers.add(timers.CHECKPOINT, perf_counter() - started, 0)

    def keep_if_best(self) -> None:
        score = self.score.form.score
        if score is not None and not self._inference:
            # Against equals, the mean reward stays the same however well they play.
            self._saver.keep_if_best(
                self.self_play.elo if self.self_play else score, self.score.step
            )

    def start_lesson(self) -> None:
        self.score.form.clear()
        self._saver.forget_best()

    def take_weights(self, arrays: Mapping[str, Array]) -> None:
        write_weights(self.leader.learner, arrays)
        self.leader.publish()
        self._oldest_version = self.leader.version
        self._is_good_enough = False
        if self.self_play:
            self.self_play.meet_new_weights(self.score.step)
        self._backlog.clear()
        self.score.form.clear()

    def retune(self, written: BehaviorSettings) -> None:
        self.settings = self._run.scaled(written)
        self.leader.retune(self.settings)

    def _stop_if_good_enough(self) -> None:
        wanted = self.settings.stop_at_reward
        if (
            wanted is not None
            and self.score.form.has_reached(wanted)
            and self._run.is_in_last_lessons
        ):
            self._is_good_enough = True
            logger.info("%r has reached a mean return of %g, so it stops.", self._name, wanted)
