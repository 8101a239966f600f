"""PPO's arithmetic without autograd. `algorithms.ppo` is the reference."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from tiltyard.algorithms.algorithm import Minibatches, Part, Setup
from tiltyard.algorithms.on_policy import OnPolicyBatch, Scheduled
from tiltyard.algorithms.optim import CpuAdam
from tiltyard.algorithms.ppo import APPO, PPO, PPOModel
from tiltyard.fused.conv_net import ConvNet, layout_of
from tiltyard.fused.ppo_losses import policy_gradient, value_gradient
from tiltyard.fused.ppo_steps import NetworkSteps
from tiltyard.fused.stack import Stack, joined
from tiltyard.fused.steps import WORK_AT_ONCE, pieces
from tiltyard.networks.body import is_dense
from tiltyard.networks.model import span_of
from tiltyard.networks.network import Network
from tiltyard.specs import Array, Sequences

# Both are weights x rows. A save waits for the critic's steps, which then take a second or two.
_MOST_WORK_LEFT = 4 * 10**10
_LEAST_SHARD_WORK, _LEAST_SHARD_ROWS = 5 * 10**5, 32


class _DenseNetwork:
    def __init__(self, network: Network, model: PPOModel, gradient: Array) -> None:
        self._stack = Stack(model.flat.values.numpy(), layout_of(network))
        self._gradient = gradient

    def evaluate(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return self._stack.evaluate(sequences)

    def backward(self, output_gradient: Array) -> None:
        self._stack.backward(output_gradient, self._gradient)


_Network = _DenseNetwork | ConvNet


class _Shard:
    """Some of a minibatch's rows, with a gradient of their own."""

    def __init__(self, model: PPOModel, actor: _Network, critic: _Network, gradient: Array) -> None:
        self.actor, self.critic = actor, critic
        self._edges = model.actor.spec.actions.branch_edges
        self._log_sigma = model.flat.values.numpy()[span_of(model.actor.log_sigma)]
        self._log_sigma_gradient = gradient[span_of(model.actor.log_sigma)]

    def learn_policy(self, batch: OnPolicyBatch, rows: slice, now: Scheduled) -> float:
        head, _ = self.actor.evaluate(_part(batch.sequences, rows, batch.sequences.memory))
        head_gradient = np.empty_like(head)
        loss = policy_gradient(
            head,
            self._log_sigma,
            self._edges,
            batch.allowed[rows],
            batch.continuous[rows],
            batch.discrete[rows],
            batch.log_prob[rows],
            batch.advantage[rows],
            now.epsilon,
            now.beta,
            1 / len(batch.advantage),
            head_gradient,
            self._log_sigma_gradient,
        )
        self.actor.backward(head_gradient)
        return loss

    def learn_values(self, batch: OnPolicyBatch, rows: slice) -> float:
        values, _ = self.critic.evaluate(_part(batch.sequences, rows, batch.critic_memory))
        delta = np.empty_like(values)
        loss = value_gradient(values, batch.returns[rows], 1 / batch.returns.size, delta)
        self.critic.backward(delta)
        return loss


def _part(sequences: Sequences, rows: slice, memory: Array | None) -> Sequences:
    return Sequences([values[rows] for values in sequences.observations], memory, sequences.lengths)


class FusedPPO(PPO):
    """Where the two networks can learn apart, `ppo_steps` makes many steps at once.

    Otherwise each takes a thread for one step, and with more threads the rows are split too.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model, threads, settings = self.model, self._threads, setup.settings.network_settings
        self._total = model.flat.gradient.numpy()
        self._others: list[Array] = []  # gradients to add to it
        self._critic_only = span_of(model.critic.head) if model.shared_critic else slice(0)
        self._actor_work = 2 * span_of(model.actor).stop
        self._loss_sums = self.loss_sums.numpy()
        dense = is_dense(setup.spec.observations, settings)
        if dense:
            rows = self._hyper.batch_size // setup.peers.size
            # Rows of one sequence cannot be split.
            count = 2 if settings.memory else threads.count_for(rows * self._actor_work)
            self._shards = [self._dense_shard(not index) for index in range(max(count // 2, 1))]
            self._critics: list[_Network] = [
                _DenseNetwork(model.critic, model, self._total) for _ in range(threads.cores)
            ]
        else:
            actor, critic = (
                ConvNet(network, model.flat, threads.cores // 2)
                for network in (model.actor, model.critic)
            )
            self._shards = [_Shard(model, actor, critic, self._total)]
            self._critics = [ConvNet(model.critic, model.flat, threads.cores)]
        # Other learners, or a limit on the whole gradient, would tie the actor to the critic.
        is_tied = setup.peers.size > 1 or self._hyper.max_grad_norm is not None
        self._apart: tuple[NetworkSteps, NetworkSteps] | None = None
        self._is_critic_behind = False
        self._unreported = 0  # minibatches, whose losses wait for the critic's
        if dense and not (is_tied or model.shared_critic):
            size, weights = self._hyper.batch_size, span_of(model.actor).stop
            most = min(size * weights // _LEAST_SHARD_WORK, size // _LEAST_SHARD_ROWS)
            shards = max(min(threads.cores, most, self._sequences_per_batch), 1)
            gradients = np.zeros((shards, len(self._total)), np.float32)
            self._apart = (
                NetworkSteps(model, model.actor, gradients, threads),
                NetworkSteps(model, model.critic, gradients, threads),
            )
            self._spare_cores = threads.cores - shards
            self.rows_at_once, self.rows_left = WORK_AT_ONCE // weights, _MOST_WORK_LEFT // weights
            model.before_reading = self._wait_for_critic
            setup.statistics.before_drain = self._finish_update

    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        rows = len(sequences.observations[0])
        work = rows * self._actor_work // 4
        count = min(self._threads.count_for(work), len(self._critics), rows)
        if count == 1 or sequences.memory is not None:
            return self._critics[0].evaluate(sequences)
        tasks = [
            partial(critic.evaluate, _part(sequences, slice(index, None, count), None))
            for index, critic in enumerate(self._critics[:count])
        ]
        values = np.empty((rows, len(self._signals.names)), np.float32)
        for index, (found, _) in enumerate(self._threads.run(tasks, work)):
            values[index::count] = found
        return values, None

    def head(self, sequences: Sequences) -> Array:
        return self._shards[0].actor.evaluate(sequences)[0]

    def gradient(self, batch: OnPolicyBatch, now: Scheduled) -> None:
        tasks = []
        size, count = len(batch.advantage), len(self._shards)
        for index, shard in enumerate(self._shards):
            rows = slice(size * index // count, size * (index + 1) // count)
            tasks.append(partial(shard.learn_policy, batch, rows, now))
            tasks.append(partial(shard.learn_values, batch, rows))
        self._total[self._critic_only] = 0
        losses = self._threads.run(tasks, size * self._actor_work)
        for gradient in self._others:
            self._total += gradient
        self._loss_sums += abs(sum(losses[::2])), sum(losses[1::2])

    def _train(self, drawn: Minibatches, now: Scheduled) -> Iterator[Part]:
        """Acting needs only the actor, so the critic's last steps are made while the game plays."""
        if self._apart is None:
            yield from super()._train(drawn, now)
            return
        actor, critic = self._apart
        background = self._threads.cores // 2  # the game needs cores too
        at_first = min(self._spare_cores, background)
        for piece in pieces(drawn, self.buffer, self.rows_left):
            self._finish_update()
            batch, steps = self._batch(piece.starts), len(piece.counts)
            inputs = joined(batch.sequences.observations)
            actor.prepare(batch, inputs, steps, now)
            critic.prepare(batch, inputs, steps, now)
            self._is_critic_behind = True
            critic.start(at_first)
            minibatches = piece.starts.reshape(steps, -1)
            at_once = max(self.rows_at_once * steps // len(inputs), 1)
            for first in range(0, steps, at_once):
                last = min(first + at_once, steps)
                actor.finish(last)
                self.model.adam_steps.fill_(actor.descent.counts[last])
                if last == steps:
                    critic.start(background - at_first)
                yield from (Part(each, 1.0) for each in minibatches[first:last])
        if self._cloning or not background:  # cloning's optimiser goes over all the parameters
            self._finish_update()

    def _targets(self) -> tuple[Array, Array]:
        self._finish_update()
        return super()._targets()

    def _report_losses(self, parts: int) -> None:
        if self._is_critic_behind:
            self._unreported = parts
        else:
            super()._report_losses(parts)

    def _wait_for_critic(self) -> None:
        if self._apart and self._is_critic_behind:
            self._apart[1].finish()

    def _finish_update(self) -> None:
        if not (self._apart and self._is_critic_behind):
            return
        self._wait_for_critic()
        self._is_critic_behind = False
        self.loss_sums += torch.tensor([network.loss for network in self._apart])
        assert isinstance(self.optimizer, CpuAdam)
        self.optimizer.skipped += max(network.descent.skipped for network in self._apart)
        if self._unreported:
            self._report_losses(self._unreported)
            self._unreported = 0

    def _dense_shard(self, is_first: bool) -> _Shard:
        model = self.model
        gradient = self._total if is_first else self._another_gradient()
        # On a shared body, the two halves would overwrite each other's gradient.
        of_critic = self._another_gradient() if model.shared_critic else gradient
        actor = _DenseNetwork(model.actor, model, gradient)
        return _Shard(model, actor, _DenseNetwork(model.critic, model, of_critic), gradient)

    def _another_gradient(self) -> Array:
        self._others.append(np.zeros_like(self._total))
        return self._others[-1]


class FusedAPPO(FusedPPO, APPO):
    pass
