"""Soft actor-critic (Haarnoja et al. 2018), with the meanings of ML-Agents' keys."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.algorithms.minibatches import global_means, sampled, whole_gradients
from tiltyard.algorithms.signals import Signals
from tiltyard.algorithms.sweep import observe, sweep
from tiltyard.backends.models import SACModel
from tiltyard.backends.seam import SACBatch, SACLosses, Sequences
from tiltyard.experience.buffer import NO_ROW, Buffer
from tiltyard.experience.rollout import Rollout
from tiltyard.experience.rows import row_type
from tiltyard.maths.schedules import FINAL_LEARNING_RATE, scheduled
from tiltyard.metrics import tags
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.hyperparameters import SACSettings
from tiltyard.specs import Array


def replay_capacity(settings: BehaviorSettings) -> int:
    """In rows. A run cannot fill more than a step and a closing row for each of its steps."""
    hyper = settings.hyperparameters
    return max(min(hyper.buffer_size, 2 * settings.max_steps), 2 * hyper.batch_size)


class SAC:
    def __init__(self, setup: Setup, hyper: SACSettings) -> None:
        settings = setup.settings
        self._setup = setup
        self._hyper = hyper
        self._signals = Signals(settings.reward_signals)
        self.model = SACModel(
            setup.spec,
            settings.network_settings,
            len(self._signals.names),
            hyper.init_entcoef,
            setup.torch_generator(),
            setup.compute.device,
        )
        self.optimizer = setup.compute.optimizer(self.model, None)
        self.buffer = Buffer(
            row_type(setup.spec, settings.network_settings),
            max(replay_capacity(settings) // setup.peers.size, 2 * settings.sequence_length),
            settings.sequence_length,
        )
        self._backend = setup.compute.sac(self.model)
        self._sequences_per_batch = hyper.batch_size // settings.sequence_length
        self._gradient_steps = self._earned(setup.first_step)  # a resume owes nothing
        self._counted = 0

    def count(self, rollout: Rollout) -> None:
        self._counted += rollout.padded_steps(self._setup.settings.sequence_length)

    def absorb(self, rollout: Rollout) -> None:
        starts = self.buffer.add(rollout)
        if self._setup.settings.network_settings.memory:
            # Run for the memories that it stores.
            deque(sweep(self.buffer, starts, self._backend, self._setup.normalizer, 64), maxlen=0)

    def steps_until_update(self, step: int) -> int:
        hyper = self._hyper
        unfilled = hyper.batch_size - self._counted
        if self._earned(step) > self._gradient_steps:
            return unfilled
        due = hyper.buffer_init_steps + (self._gradient_steps + 1) * hyper.steps_per_update
        return max(unfilled, math.ceil(due) - step, 1)

    def update(self, step: int) -> Iterator[None]:
        hyper = self._hyper
        rate = scheduled(
            hyper.learning_rate_schedule,
            hyper.learning_rate,
            FINAL_LEARNING_RATE,
            self._setup.progress(step),
        )
        owed = self._earned(step) - self._gradient_steps
        setup, buffer, parts = self._setup, self.buffer, 0
        drawn = sampled(
            buffer, self._sequences_per_batch, owed, setup.peers, setup.random, setup.own_random
        )
        yield

        for took_part in whole_gradients(
            drawn, buffer, self.model, setup.peers, self._differentiate
        ):
            self.optimizer.step(rate)
            self._backend.follow(hyper.tau)
            self._gradient_steps += 1
            parts += took_part
            yield
        self._report(
            SACLosses(*global_means(self._backend.take_losses(), parts, setup.peers)), rate
        )

    def _earned(self, step: int) -> int:
        return int(max(step - self._hyper.buffer_init_steps, 0) / self._hyper.steps_per_update)

    def _differentiate(self, starts: Array) -> None:
        self._backend.gradient(self._batch(starts))

    def _batch(self, starts: Array) -> SACBatch:
        buffer, random = self.buffer, self._setup.own_random
        places, lengths = buffer.unroll(starts)
        successors = buffer.successor[places]
        goes_on = successors != NO_ROW
        successors = np.where(goes_on, successors, places)  # any row will do: its discount is 0
        memory = critic_memory = following_rows = following_lengths = None
        if lengths is not None:
            # The target reads each sequence from its start, and one row further.
            memory, critic_memory = buffer.rows["memory"][starts], buffer.critic_memory[starts]
            successors = np.insert(successors, np.cumsum(lengths) - lengths, starts)
            following_lengths = lengths + 1
            following_rows = np.arange(len(places)) + np.repeat(np.arange(len(starts)), lengths) + 1
        normalizer, continuous = self._setup.normalizer, buffer.rows["continuous"][places]
        return SACBatch(
            Sequences(observe(buffer, places, normalizer), memory, lengths),
            critic_memory,
            buffer.rows["allowed"][places],
            continuous,
            buffer.rows["discrete"][places],
            following=Sequences(
                observe(buffer, successors, normalizer), critic_memory, following_lengths
            ),
            following_rows=following_rows,
            rewards=self._signals.rewards(buffer.rows, places),
            discounts=goes_on[:, None] * self._signals.gammas,
            noise=random.standard_normal(continuous.shape, np.float32),
        )

    def _report(self, losses: SACLosses, rate: float) -> None:
        add = self._setup.statistics.add
        add(tags.POLICY_LOSS, losses.policy)
        add(tags.VALUE_LOSS, losses.value)
        add(tags.Q1_LOSS, losses.q1)
        add(tags.Q2_LOSS, losses.q2)
        add(tags.sac_value(self._signals.names[0]), losses.mean_value)
        add(tags.LEARNING_RATE, rate)
        continuous, *branches = map(math.exp, self.model.log_coefficients.tolist())
        if self._setup.spec.actions.continuous:
            add(tags.CONTINUOUS_ENTROPY_COEFF, continuous)
        if branches:
            add(tags.DISCRETE_ENTROPY_COEFF, sum(branches) / len(branches))
