"""One behaviour's way through a run, from its first weights to its final model."""

import logging
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.backends.compute import choose_compute
from tiltyard.backends.lanes import Lanes
from tiltyard.checkpoints.folder import RunFolder
from tiltyard.checkpoints.initial import initial_checkpoint
from tiltyard.checkpoints.store import CheckpointStore
from tiltyard.curriculum.lessons import Curriculum
from tiltyard.experience.rollout import Rollout
from tiltyard.maths.normalizer import Normalizer
from tiltyard.metrics import timers
from tiltyard.metrics.reporter import Reporter
from tiltyard.networks.limits import require_trainable
from tiltyard.runtime.learner import Learner
from tiltyard.runtime.learner_state import checkpoint_of, restore
from tiltyard.runtime.saver import Saver
from tiltyard.runtime.scorekeeper import Scorekeeper, next_multiple
from tiltyard.runtime.sizing import require_memory
from tiltyard.settings.run import RunSettings
from tiltyard.specs import BehaviorSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What the behaviours of a run share."""

    settings: RunSettings
    seed: int
    folder: RunFolder
    curriculum: Curriculum
    reporter: Reporter
    timers: timers.Timers
    lanes: Lanes


class Course:
    def __init__(self, name: str, spec: BehaviorSpec, run: Run) -> None:
        self.settings = settings = run.settings.for_behavior(name)
        self._name = name
        self._run = run
        self._inference = run.settings.checkpoint_settings.inference
        self._has_noted_groups = False
        network = settings.network_settings
        require_trainable(name, spec, network)
        if not self._inference:
            require_memory(name, spec, settings)

        store = CheckpointStore(run.folder, name, settings.keep_checkpoints)
        own = store.load() if run.settings.checkpoint_settings.resume else None
        checkpoint = own or initial_checkpoint(run.settings, name)
        step = own.step if own else 0
        self.score = Scorekeeper(name, settings, step, run.reporter, lambda: run.curriculum.lessons)
        setup = Setup(
            spec,
            settings,
            choose_compute(name, spec, network, run.settings.torch_settings, run.lanes),
            Normalizer(spec.observations, network.normalize),
            self.score.statistics,
            np.random.default_rng([run.seed, step, *name.encode()]),
            step,
        )
        self.learner = Learner(name, setup, run.timers)
        self._saver = Saver(store, self.learner)
        if checkpoint:
            restore(self.learner, checkpoint, resuming=own is not None)
        if own and not self._inference:
            self._saver.load_replay()
        self._next_checkpoint = next_multiple(step, settings.checkpoint_interval)
        run.reporter.start_behavior(name, run.folder.behavior_dir(name), settings, step)
        self._announce(has_weights=checkpoint is not None, resumed=own is not None)

    @property
    def is_finished(self) -> bool:
        return not self._inference and self.score.step > self.settings.max_steps

    @property
    def is_training(self) -> bool:
        return not self._inference and not self.is_finished

    @property
    def progress(self) -> float:
        return self.score.step / max(self.settings.max_steps, 1)

    def quota(self) -> int:
        """Steps until something is due."""
        step = self.score.step
        dues = [self.score.next_summary - step]
        if self.is_training:
            dues += [
                self.learner.algorithm.steps_until_update(step),
                self._next_checkpoint - step,
                self.settings.max_steps + 1 - step,
            ]
        return max(min(dues), 1)

    def absorb(self, rollout: Rollout) -> None:
        training = self.is_training
        self.score.count(rollout, training)
        self._run.curriculum.record_returns(self._name, rollout.episodes["episode_reward"])
        if training:
            self.learner.absorb(rollout)
        if not self._has_noted_groups and rollout.trajectories["episode_group_reward"].any():
            self._has_noted_groups = True
            logger.warning(
                "%r gets group rewards. %s adds them to each agent's own reward.",
                self._name,
                self.settings.trainer_type.upper(),
            )

    @property
    def update_is_due(self) -> bool:
        return self.is_training and self.learner.algorithm.steps_until_update(self.score.step) <= 0

    @property
    def checkpoint_is_due(self) -> bool:
        return self.is_training and self.score.step >= self._next_checkpoint

    def save(self, with_model: bool, final: bool = False) -> None:
        if self._inference:
            return
        started, step = perf_counter(), self.score.step
        checkpoint = checkpoint_of(self.learner, step, self._run.curriculum.lessons)
        if with_model:
            self._next_checkpoint = next_multiple(step, self.settings.checkpoint_interval)
            self._saver.save_with_model(checkpoint, self.score.mean_reward, final)
        else:
            self._saver.save_resumable(checkpoint)
        self._run.timers.add(timers.CHECKPOINT, perf_counter() - started)

    def _announce(self, has_weights: bool, resumed: bool) -> None:
        name, step = self._name, self.score.step
        logger.info("%r runs on %s.", name, self.learner.setup.compute)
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
