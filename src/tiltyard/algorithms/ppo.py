"""Proximal policy optimisation (Schulman et al. 2017), with the meanings of ML-Agents' keys."""

from collections.abc import Iterator

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.algorithms.minibatches import global_means, shuffled, whole_gradients
from tiltyard.algorithms.signals import Signals
from tiltyard.algorithms.sweep import observe, sweep
from tiltyard.backends.models import PPOModel
from tiltyard.backends.seam import PPOBatch, PPOLosses, Sequences
from tiltyard.experience.buffer import Buffer
from tiltyard.experience.rollout import Rollout
from tiltyard.experience.rows import row_type
from tiltyard.maths.returns import v_trace
from tiltyard.maths.schedules import FINAL_BETA, FINAL_EPSILON, FINAL_LEARNING_RATE, scheduled
from tiltyard.metrics import tags
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.hyperparameters import PPOSettings
from tiltyard.specs import Array


def buffer_capacity(settings: BehaviorSettings) -> int:
    """In rows, with room for the trajectories that pass buffer_size: growing takes a copy."""
    return min(settings.hyperparameters.buffer_size, settings.max_steps) * 9 // 8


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
            row_type(setup.spec, settings.network_settings),
            buffer_capacity(settings) // setup.peers.size,
            settings.sequence_length,
        )
        self._backend = setup.compute.ppo(self.model, hyper.batch_size // setup.peers.size)
        self._sequences_per_batch = hyper.batch_size // settings.sequence_length
        self._chain_starts: list[Array] = []
        self._counted = 0

    def count(self, rollout: Rollout) -> None:
        self._counted += rollout.padded_steps(self._setup.settings.sequence_length)

    def absorb(self, rollout: Rollout) -> None:
        self.buffer.make_room(len(rollout.rows))
        self._chain_starts.append(self.buffer.add(rollout))

    def steps_until_update(self, step: int) -> int:
        # A buffer_size below batch_size would give an update with no minibatch in it.
        wanted = max(self._hyper.buffer_size + 1, self._hyper.batch_size)
        return wanted - self._counted

    def update(self, step: int) -> Iterator[None]:
        hyper, progress = self._hyper, self._setup.progress(step)
        rate = scheduled(
            hyper.learning_rate_schedule, hyper.learning_rate, FINAL_LEARNING_RATE, progress
        )
        epsilon = scheduled(hyper.epsilon_schedule, hyper.epsilon, FINAL_EPSILON, progress)
        beta = scheduled(hyper.beta_schedule, hyper.beta, FINAL_BETA, progress)
        advantage, returns = self._targets()
        yield

        def differentiate(starts: Array) -> None:
            self._backend.gradient(self._batch(starts, advantage, returns), epsilon, beta)

        buffer, peers, parts = self.buffer, self._setup.peers, 0
        for _ in range(hyper.num_epoch):
            epoch = shuffled(buffer, self._sequences_per_batch, peers, self._setup.random)
            for took_part in whole_gradients(epoch, buffer, self.model, peers, differentiate):
                self.optimizer.step(rate)
                parts += took_part
                yield

        buffer.clear()
        self._chain_starts.clear()
        self._counted = 0
        losses = PPOLosses(*global_means(self._backend.take_losses(), parts, peers))
        add = self._setup.statistics.add
        add(tags.POLICY_LOSS, losses.policy)
        add(tags.VALUE_LOSS, losses.value)
        add(tags.LEARNING_RATE, rate)
        add(tags.EPSILON, epsilon)
        add(tags.BETA, beta)

    def _targets(self) -> tuple[Array, Array]:
        """Each row's normalised advantage [N] and returns [N, signals]."""
        buffer = self.buffer
        values = self._values()
        advantages = v_trace(
            self._signals.rewards(buffer.rows, slice(len(buffer))),
            values,
            self._importance(),
            buffer.successor,
            buffer.closes,
            self._signals.gammas,
            self._hyper.lambd,
        )
        for name, mean in zip(self._signals.names, self._step_means(values), strict=True):
            self._setup.statistics.add(tags.value_estimate(name), mean)
        advantage = advantages.mean(axis=1, keepdims=True, dtype=np.float64)
        advantage -= self._step_means(advantage)
        advantage /= np.sqrt(self._step_means(advantage**2)) + 1e-10
        return advantage[:, 0].astype(np.float32), advantages + values

    def _importance(self) -> Array:
        """PPO takes all its experience as the present policy's."""
        return np.ones(len(self.buffer), np.float32)

    def _step_means(self, columns: Array) -> Array:
        """Over all learners' steps, without the rows that only close a trajectory."""
        steps, _ = self.buffer.unroll(self.buffer.sequence_starts())
        sums = columns[steps].sum(axis=0, dtype=np.float64)
        return global_means(sums, len(steps), self._setup.peers)

    def _values(self) -> Array:
        # The critic has not changed since the last update, so one late pass does for all rows.
        buffer, setup = self.buffer, self._setup
        if setup.settings.network_settings.memory:
            starts = np.concatenate([np.empty(0, np.int64), *self._chain_starts])
            # The sweep follows each chain into its continuations by itself.
            starts = np.setdiff1d(starts, buffer.successor[: len(buffer)])
        else:
            starts = np.arange(len(buffer))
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
