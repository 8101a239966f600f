"""One behaviour's way through a run, from its first weights to its final model."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from tiltyard.backends.policy import Weights
from tiltyard.checkpoints.folder import RunFolder
from tiltyard.checkpoints.initial import initial_checkpoint
from tiltyard.checkpoints.store import CheckpointStore
from tiltyard.curriculum.league import League
from tiltyard.curriculum.lessons import Curriculum, Standing
from tiltyard.experience.demonstrations import load_demonstrations
from tiltyard.experience.rollout import Rollout
from tiltyard.metrics import timers
from tiltyard.metrics.reporter import Reporter
from tiltyard.networks.limits import require_trainable
from tiltyard.runtime.follower import Link
from tiltyard.runtime.leader import Leader
from tiltyard.runtime.learner import Blueprint, Learner, Seat
from tiltyard.runtime.learner_state import checkpoint_of, restore
from tiltyard.runtime.placement import choose_placement
from tiltyard.runtime.saver import Saver
from tiltyard.runtime.scorekeeper import Scorekeeper, next_multiple
from tiltyard.runtime.self_play import SelfPlay
from tiltyard.runtime.sizing import require_memory
from tiltyard.settings.hyperparameters import TrainerType
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import local_path
from tiltyard.specs import Array, BehaviorSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What the behaviours of a run share."""

    settings: RunSettings
    seed: int
    folder: RunFolder
    curriculum: Curriculum
    league: League[Weights]
    reporter: Reporter
    timers: timers.Timers
    seat: Seat
    followers: Sequence[Link]


class Course:
    def __init__(self, name: str, spec: BehaviorSpec, run: Run, machines: int) -> None:
        """`machines` is how many its learners are on."""
        written = run.settings.for_behavior(name)
        self.settings = settings = run.settings.distributed_settings.scaled(
            written, run.seat.peers.size
        )
        self._backlog: deque[Rollout] = deque()
        self._name = name
        self._run = run
        self._inference = run.settings.checkpoint_settings.inference
        self._has_noted_groups = settings.trainer_type is TrainerType.POCA
        require_trainable(name, spec, settings.network_settings)
        if not self._inference:
            require_memory(name, spec, settings, machines)

        store = CheckpointStore(run.folder, name, settings.keep_checkpoints)
        own = store.load() if run.settings.checkpoint_settings.resume else None
        checkpoint = own or initial_checkpoint(run.settings, name)
        step = own.step if own else 0
        self.score = Scorekeeper(name, settings, step, run.reporter, lambda: run.curriculum.lessons)
        placement, reason = choose_placement(
            name,
            spec,
            settings,
            run.settings.torch_settings,
            run.seat.lanes,
            is_seeded=run.settings.env_settings.seed != -1,
            learners=run.seat.peers.size,
        )
        if self._inference:  # its buffer is never used, and may not fit this machine
            settings = settings.replace(max_steps=0)
        demonstrations = {
            path: load_demonstrations(
                local_path(path),
                name,
                spec,
                settings.network_settings,
                run.settings.env_settings.image_order,
            )
            for path in (() if self._inference else settings.demo_paths)
        }
        blueprint = Blueprint(name, spec, settings, placement, run.seed, step, demonstrations)
        learner = Learner(blueprint, run.seat, self.score.statistics, run.timers)
        self.leader = Leader(learner, run.followers)
        self._saver = Saver(store, self.leader)
        if checkpoint:
            restore(self.leader, checkpoint, resuming=own is not None)
        self.leader.enlist()
        self.self_play = settings.self_play and SelfPlay(
            settings.self_play, run.league, self.leader, step
        )
        if self.self_play and own:
            self.self_play.resume(own)
        if own and not self._inference:
            self._saver.load_replay()
        self._next_checkpoint = next_multiple(step, settings.checkpoint_interval)
        run.reporter.start_behavior(name, run.folder.behavior_dir(name), self.settings, step)
        logger.info("%r %s, %s.", name, placement, reason)
        self._announce(has_weights=checkpoint is not None, resumed=own is not None)

    @property
    def is_finished(self) -> bool:
        return not self._inference and self.score.step > self.settings.max_steps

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
            self._saver.save_with_model(checkpoint, self.score.mean_reward, final)
        else:
            self._saver.save_resumable(checkpoint)
        self._run.timers.add(timers.CHECKPOINT, perf_counter() - started)

    def save_replay(self) -> None:
        if not self._inference:
            started = perf_counter()
            self._saver.save_replay()
            self._run.timers.add(timers.CHECKPOINT, perf_counter() - started, 0)

    def _announce(self, has_weights: bool, resumed: bool) -> None:
        name, step = self._name, self.score.step
        if self._inference and not has_weights:
            logger.warning(
                "%r has no weights to load, so it acts untrained. Add --resume or "
                "--initialize-from to --inference.",
                name,
            )
        elif resumed and self.is_finished:
            logger.warning(
                "%r is at step %d, past its max_steps. Raise that to train on.", name, step
            )
        elif resumed:
            logger.info("Resuming training from step %d.", step)
        elif self._run.settings.checkpoint_settings.resume:
            logger.warning("%r has no checkpoint in this run, so it starts at step 0.", name)
