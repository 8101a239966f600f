"""What off-policy trainers share: the replay buffer, the warm-up, and the updates that are owed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch

from tiltyard.algorithms.algorithm import (
    FINAL_LEARNING_RATE,
    Minibatches,
    Part,
    Setup,
    global_means,
    parts_of,
    sampled,
    scheduled,
)
from tiltyard.algorithms.cloning import cloning_for
from tiltyard.algorithms.registry import OffPolicySettings
from tiltyard.algorithms.rewards.streams import RewardStreams
from tiltyard.experience.buffer import Buffer
from tiltyard.experience.rollout import Rollout, row_type
from tiltyard.metrics import tags
from tiltyard.networks.body import is_dense
from tiltyard.networks.model import Model

_SPARE_UPDATES = 8
_MADE_PER_GATHERED = 32
_MOST_OWED = 256  # it goes on for no longer than this when the game pauses
M = TypeVar("M", bound=Model)


class OffPolicy(ABC, Generic[M]):
    loss_tags: ClassVar[Sequence[str]]
    favours_recent: ClassVar[bool] = False
    _most_gathered = 1  # gradient steps, which may wait to be made as one update

    def __init__(self, setup: Setup, model: M) -> None:
        settings = setup.settings
        self._setup = setup
        self.model = model
        self.optimizer = setup.optimizer(model)
        self._signals = RewardStreams(setup, model)
        self._cloning = cloning_for(setup, model)
        self.buffer = Buffer(
            row_type(setup.spec, settings.network_settings),
            max(setup.buffer_rows, 2 * settings.sequence_length),
            settings.sequence_length,
            self._signals.outlive_episodes,
        )
        self.loss_sums = torch.zeros(len(self.loss_tags), device=setup.device)
        self._gradient_steps = self._signal_steps = 0  # since this start: a resume owes nothing
        dense = is_dense(setup.spec.observations, settings.network_settings)
        self._fewest_steps, self._most_steps = self._hyper.ratios(settings.max_steps, dense)
        self._parts = 0  # minibatches of this update in which this learner had rows
        self._waived = 0  # gradient steps that there was no time for
        self._reported = 0  # steps since the warm-up, at the last update
        self._counted = self._shared = self._stored = 0  # padded; to all learners; to this one

    def count(self, rollout: Rollout) -> None:
        self._counted += rollout.padded_steps(self._setup.settings.sequence_length)
        self._shared += rollout.steps
        self._signals.count(rollout)

    def absorb(self, rollout: Rollout) -> None:
        self._store(rollout)
        self._stored += rollout.steps

    def drop_on_policy_data(self) -> None:
        """Any weights can learn from a replay."""

    def start_lesson(self) -> None:
        """As in ML-Agents, the replay stays."""

    def steps_until_update(self, step: int) -> int:
        hyper = self._hyper
        unfilled = hyper.batch_size - self._counted
        warm = self._steps_since_warm_up(step, self._shared)
        # A stop leaves a small share of the steps unmade, and the run's end none.
        gathered = min(self._most_gathered, 1 + self._gradient_steps // _MADE_PER_GATHERED)
        if self._setup.settings.max_steps - step < 2 * gathered * self._fewest_steps:
            gathered = 1
        if self._owed(warm) >= gathered:
            return unfilled
        due = (self._gradient_steps + self._waived + gathered) * self._fewest_steps
        return max(unfilled, math.ceil(due) - warm, 1)

    def update(self, step: int) -> Iterator[None]:
        hyper = self._hyper
        rate = scheduled(
            hyper.learning_rate_schedule,
            hyper.learning_rate,
            FINAL_LEARNING_RATE,
            self._setup.progress(step),
        )
        stored = int(self._setup.peers.all_reduce_sum(np.array([self._stored]))[0])
        warm = max(self._steps_since_warm_up(step, stored), 0)
        self._waived += max(self._owed(warm) - _MOST_OWED, 0) * (not hyper.has_fixed_ratio)
        # Beyond the least that it owes, it makes a few at a time, and so keeps in touch.
        least = int(warm / self._most_steps) - self._gradient_steps
        drawn = self._draw(max(least, min(self._owed(warm), _SPARE_UPDATES)))
        yield

        self._parts = 0
        for part in self._train(drawn, rate):
            if self._cloning:
                self._cloning.teach(step)
            self._gradient_steps += 1
            self._parts += part.share > 0
            yield
        self._report_losses(rate)
        count, played, self._reported = len(drawn.counts), warm - self._reported, warm
        if count and self._setup.settings.trainer.streams:  # each gradient step has an equal say
            self._setup.statistics.add(tags.STEPS_PER_UPDATE, np.full(count, played / count))
        if self._signals.models:
            self._teach_reward_models(warm)

    @abstractmethod
    def _train(self, drawn: Minibatches, rate: float) -> Iterator[Part]:
        """Yield each minibatch once its gradient step is made, or is left to other threads."""

    def _store(self, rollout: Rollout) -> None:
        self.buffer.add(rollout)

    def _report_losses(self, rate: float) -> None:
        means = global_means(self.loss_sums.tolist(), self._parts, self._setup.peers)
        self.loss_sums.zero_()
        self._report(dict(zip(self.loss_tags, means, strict=True)) | {tags.LEARNING_RATE: rate})

    def _report(self, figures: dict[str, float]) -> None:
        for tag, figure in figures.items():
            self._setup.statistics.add(tag, figure)

    @property
    def _hyper(self) -> OffPolicySettings:
        hyper = self._setup.settings.hyperparameters
        assert isinstance(hyper, OffPolicySettings)
        return hyper

    def _steps_since_warm_up(self, step: int, stored: int) -> int:
        """A loaded replay counts towards buffer_init_steps. Without one, that applies anew."""
        played = step - self._setup.first_step
        loaded = max(stored - played, self._setup.warm_steps)
        return played - max(self._hyper.buffer_init_steps - loaded, 0)

    def _owed(self, warm: int) -> int:
        """The gradient steps that it may make now."""
        return int(warm / self._fewest_steps) - self._gradient_steps - self._waived

    def _draw(self, minibatches: int) -> Minibatches:
        setup = self._setup
        size = self._hyper.batch_size // setup.settings.sequence_length
        return sampled(self.buffer, size, minibatches, setup, self.favours_recent)

    def _teach_reward_models(self, warm: int) -> None:
        earned = self._hyper.reward_model_steps(warm, self._gradient_steps)
        drawn, self._signal_steps = self._draw(earned - self._signal_steps), earned
        for part in parts_of(drawn, self.buffer, self._setup.peers):
            self._signals.learn(self.buffer, part)
        self._signals.report()
