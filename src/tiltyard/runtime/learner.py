"""The role that learns: it turns one behaviour's rollouts into versioned weights."""

import logging
from collections.abc import Callable
from time import perf_counter

import numpy as np

from tiltyard.algorithms.algorithm import Algorithm, Setup
from tiltyard.algorithms.ppo import PPO
from tiltyard.algorithms.sac import SAC
from tiltyard.backends.policy import Weights
from tiltyard.errors import TrainingError
from tiltyard.experience.rollout import Rollout
from tiltyard.experience.rows import sensor_field
from tiltyard.metrics import tags, timers
from tiltyard.settings.hyperparameters import PPOSettings, SACSettings

logger = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 30


class Learner:
    def __init__(self, name: str, setup: Setup, clock: timers.Timers) -> None:
        self.name = name
        self.setup = setup
        self.algorithm = _algorithm(setup)
        self.version = 0  # counts updates
        self._timers = clock
        self._skipped = self._skipped_in_a_row = 0

    def absorb(self, rollout: Rollout) -> None:
        is_step = rollout.is_step
        for index, moments in self.setup.normalizer.moments.items():
            moments.update(rollout.rows[sensor_field(index)][is_step])
        age = self.version - np.mean(rollout.rows["version"][is_step])
        self.setup.statistics.add(tags.EXPERIENCE_AGE, float(age))
        self.algorithm.absorb(rollout)

    def update(self, step: int, carry_on: Callable[[], bool]) -> None:
        """Run one update, for as long as `carry_on` allows."""
        started = perf_counter()
        gradient_steps = self.algorithm.update(step)
        next(gradient_steps)
        prepared = latest = perf_counter()
        count = 0
        for _ in gradient_steps:
            count += 1
            latest = perf_counter()
            if not carry_on():
                break
        self.version += 1
        self._timers.add(timers.GRADIENT_STEP, latest - prepared, count)
        self._timers.add(timers.UPDATE, perf_counter() - started)
        self._watch_gradients(self.algorithm.optimizer.take_skipped(), count)

    def weights(self, known_version: int | None) -> Weights:
        is_new = known_version != self.version
        actor = self.algorithm.model.actor_weights() if is_new else None
        return Weights(self.version, actor, self.setup.normalizer.state())

    def _watch_gradients(self, skipped: int, count: int) -> None:
        if skipped and not self._skipped:
            logger.warning(
                "A gradient of %r was not finite, so that step was skipped. Very large rewards "
                "or observations are the usual cause.",
                self.name,
            )
        self._skipped += skipped
        self._skipped_in_a_row = self._skipped_in_a_row + skipped if skipped == count else 0
        if self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise TrainingError(
                f"The last {self._skipped_in_a_row} gradients of {self.name!r} were not finite, "
                "and none was applied. Scale down the game's rewards, set `normalize: true` or "
                "lower learning_rate, then continue with --resume."
            )


def _algorithm(setup: Setup) -> Algorithm:
    hyper = setup.settings.hyperparameters
    if isinstance(hyper, SACSettings):
        return SAC(setup, hyper)
    assert isinstance(hyper, PPOSettings), "other trainers are refused with the settings"
    return PPO(setup, hyper)
