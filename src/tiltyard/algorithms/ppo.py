"""Proximal policy optimisation (Schulman et al. 2017), with the meanings of ML-Agents' keys."""

from collections.abc import Iterator

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.algorithms.signals import Signals
from tiltyard.algorithms.sweep import observe, sweep
from tiltyard.backends.models import PPOModel
from tiltyard.backends.seam import PPOBatch, Sequences
from tiltyard.experience.buffer import Buffer
from tiltyard.experience.rollout import Rollout
from tiltyard.experience.rows import row_type
from tiltyard.maths.returns import generalized_advantages
from tiltyard.maths.schedules import FINAL_BETA, FINAL_EPSILON, FINAL_LEARNING_RATE, scheduled
from tiltyard.metrics import tags
from tiltyard.settings.hyperparameters import PPOSettings
from tiltyard.specs import Array


class PPO:
    def __init__(self, setup: Setup, hyper: PPOSettings) -> None:
        settings = setup.settings
        self._setup = setup
        self._hyper = hyper
        self._signals = Signals(settings.reward_signals)
        self.model = PPOModel(
            setup.spec,
            settings.network_settings,
            len(self._signals.names),
            hyper.shared_critic,
            setup.torch_generator(),
            setup.compute.device,
        )
        self.optimizer = setup.compute.optimizer(self.model, hyper.max_grad_norm)
        self.buffer = Buffer(
            row_type(setup.spec, settings.network_settings), 0, settings.sequence_length
        )
        self._backend = setup.compute.ppo(self.model, hyper.batch_size)
        self._sequences_per_batch = hyper.batch_size // settings.sequence_length
        self._chain_starts: list[Array] = []

    def absorb(self, rollout: Rollout) -> None:
        self.buffer.make_room(len(rollout.rows))
        self._chain_starts.append(self.buffer.add(rollout))

    def steps_until_update(self, step: int) -> int:
        # A buffer_size below batch_size would give an update with no minibatch in it.
        wanted = max(self._hyper.buffer_size + 1, self._hyper.batch_size)
        return wanted - self.buffer.padded_steps

    def update(self, step: int) -> Iterator[None]:
        hyper, progress = self._hyper, self._setup.progress(step)
        rate = scheduled(
            hyper.learning_rate_schedule, hyper.learning_rate, FINAL_LEARNING_RATE, progress
        )
        epsilon = scheduled(hyper.epsilon_schedule, hyper.epsilon, FINAL_EPSILON, progress)
        beta = scheduled(hyper.beta_schedule, hyper.beta, FINAL_BETA, progress)
        advantage, returns = self._targets()
        starts, size = self.buffer.sequence_starts(), self._sequences_per_batch
        batches = len(starts) // size
        yield

        for _ in range(hyper.num_epoch):
            shuffled = self._setup.random.permutation(starts)
            for chosen in shuffled[: batches * size].reshape(batches, size):
                self._backend.gradient(self._batch(chosen, advantage, returns), epsilon, beta)
                self.optimizer.step(rate)
                yield

        self.buffer.clear()
        self._chain_starts.clear()
        losses, add = self._backend.take_losses(), self._setup.statistics.add
        add(tags.POLICY_LOSS, losses.policy / (batches * hyper.num_epoch))
        add(tags.VALUE_LOSS, losses.value / (batches * hyper.num_epoch))
        add(tags.LEARNING_RATE, rate)
        add(tags.EPSILON, epsilon)
        add(tags.BETA, beta)

    def _targets(self) -> tuple[Array, Array]:
        """Each row's normalised advantage [N] and returns [N, signals]."""
        buffer = self.buffer
        values = self._values()
        advantages = generalized_advantages(
            self._signals.rewards(buffer.rows, slice(len(buffer))),
            values,
            buffer.successor,
            buffer.closes,
            self._signals.gammas,
            self._hyper.lambd,
        )
        steps, _ = buffer.unroll(buffer.sequence_starts())
        for name, mean in zip(self._signals.names, values[steps].mean(axis=0), strict=True):
            self._setup.statistics.add(tags.value_estimate(name), mean)
        advantage = advantages.mean(axis=1)
        advantage -= advantage[steps].mean()
        advantage /= advantage[steps].std(dtype=np.float64) + 1e-10
        return advantage, advantages + values

    def _values(self) -> Array:
        # The critic has not changed since the last update, so one late pass does for all rows.
        buffer, setup = self.buffer, self._setup
        has_memory = setup.settings.network_settings.memory is not None
        starts = np.concatenate(self._chain_starts) if has_memory else np.arange(len(buffer))
        values = np.zeros((len(buffer), len(self._signals.names)), np.float32)
        at_once = max(self._sequences_per_batch, 256)
        for rows, found in sweep(buffer, starts, self._backend, setup.normalizer, at_once):
            values[rows] = found
        return values

    def _batch(self, starts: Array, advantage: Array, returns: Array) -> PPOBatch:
        buffer = self.buffer
        rows, lengths = buffer.unroll(starts)
        observations = observe(buffer, rows, self._setup.normalizer)
        memory = critic_memory = None
        if lengths is not None:
            memory = buffer.rows["memory"][starts]
            critic_memory = memory if self._hyper.shared_critic else buffer.critic_memory[starts]
        return PPOBatch(
            Sequences(observations, memory, lengths),
            critic_memory,
            buffer.rows["allowed"][rows],
            buffer.rows["continuous"][rows],
            buffer.rows["discrete"][rows],
            buffer.rows["log_prob"][rows],
            advantage[rows],
            returns[rows],
        )
