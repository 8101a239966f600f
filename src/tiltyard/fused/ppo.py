"""PPO's arithmetic without autograd. `algorithms.ppo` is the reference."""

from functools import cached_property, partial

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.algorithms.on_policy import OnPolicyBatch, Scheduled
from tiltyard.algorithms.ppo import APPO, PPO, PPOModel
from tiltyard.experience.buffer import Buffer
from tiltyard.fused.apart import LearnsApart
from tiltyard.fused.conv_net import ConvNet, layout_of
from tiltyard.fused.conv_steps import ConvSteps
from tiltyard.fused.ppo_losses import policy_gradient, value_gradient
from tiltyard.fused.ppo_steps import NetworkSteps
from tiltyard.fused.stack import Stack
from tiltyard.kernels.threads import PerThread
from tiltyard.networks.body import is_dense
from tiltyard.networks.model import span_of
from tiltyard.networks.network import Network
from tiltyard.specs import Array, Sequences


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
        head, _ = self.actor.evaluate(batch.sequences.part(rows))
        loss, delta = self.policy_loss(head, batch, rows, now)
        self.actor.backward(delta)
        return loss

    def policy_loss(
        self, head: Array, batch: OnPolicyBatch, rows: slice, now: Scheduled
    ) -> tuple[float, Array]:
        """Also the gradient of `head`. That of log sigma is written."""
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
        return loss, head_gradient

    def learn_values(self, batch: OnPolicyBatch, rows: slice, now: Scheduled) -> float:
        values, _ = self.critic.evaluate(
            batch.sequences.part(rows)._replace(memory=batch.critic_memory)
        )
        loss, delta = _value_loss(values, batch, rows, now)
        self.critic.backward(delta)
        return loss


def _value_loss(
    values: Array, batch: OnPolicyBatch, rows: slice, _: Scheduled
) -> tuple[float, Array]:
    delta = np.empty_like(values)
    return value_gradient(values, batch.returns[rows], 1 / batch.returns.size, delta), delta


class FusedPPO(LearnsApart[PPOModel, Buffer], PPO):
    """Where the two networks can learn apart, `ppo_steps` or `conv_steps` makes many steps at once.

    Otherwise each takes a thread for one step, and with more threads the rows are split too.
    """

    _dense_steps: tuple[NetworkSteps, NetworkSteps] | None = None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model, threads, settings = self.model, self._threads, setup.settings.network_settings
        self._total = model.flat.gradient.numpy()
        self._others: list[Array] = []  # gradients to add to it
        self._critic_only = span_of(model.critic.head) if model.shared_critic else slice(0)
        self._actor_work = 2 * span_of(model.actor).stop
        self._loss_sums = self.loss_sums.numpy()
        self._is_dense = is_dense(setup.spec.observations, settings)
        self._value_parts = threads.cores if self._is_dense else 1  # convolutions split their own
        self._critic = PerThread(partial(self._network, model.critic, self._total, threads.cores))
        if self._is_tied or model.shared_critic:
            return
        if self._is_dense:
            gradients = self._shard_gradients()
            self._dense_steps = (
                NetworkSteps(model, model.actor, gradients, threads),
                NetworkSteps(model, model.critic, gradients, threads),
            )
            self._learn_apart(*self._dense_steps, len(gradients))
        else:
            self._conv_steps = (
                ConvSteps(model, model.actor, self._shards[0].policy_loss, threads),
                ConvSteps(model, model.critic, _value_loss, threads),
            )
            self._learn_apart(*self._conv_steps, shards=1)

    def _values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return self._critic.value.evaluate(sequences)

    def head(self, sequences: Sequences) -> Array:
        return self._shards[0].actor.evaluate(sequences)[0]

    def gradient(self, batch: OnPolicyBatch, now: Scheduled) -> None:
        tasks = []
        size, count = len(batch.advantage), len(self._shards)
        for index, shard in enumerate(self._shards):
            rows = slice(size * index // count, size * (index + 1) // count)
            tasks.append(partial(shard.learn_policy, batch, rows, now))
            tasks.append(partial(shard.learn_values, batch, rows, now))
        self._total[self._critic_only] = 0
        losses = self._threads.run(tasks, size * self._actor_work)
        for gradient in self._others:
            self._total += gradient
        self._loss_sums += abs(sum(losses[::2])), sum(losses[1::2])

    def _prepare(self, starts: Array, steps: int, now: Scheduled) -> None:
        if self._dense_steps:
            batch, inputs = self._batch(starts, observes=False), self._dense_inputs(starts)
            for dense in self._dense_steps:
                dense.prepare(batch, inputs, steps, now)
        else:
            minibatches = [self._batch(each) for each in starts.reshape(steps, -1)]
            for network in self._conv_steps:
                network.prepare(minibatches, now)

    @cached_property
    def _shards(self) -> list[_Shard]:
        rows = self._hyper.batch_size // self._setup.peers.size
        # Rows of one sequence cannot be split.
        splits = self._is_dense and not self._setup.settings.network_settings.memory
        count = self._threads.count_for(rows * self._actor_work) // 2 if splits else 1
        others = [self._another_gradient() for _ in range(count - 1)]
        return [self._shard(gradient) for gradient in (self._total, *others)]

    def _shard(self, gradient: Array) -> _Shard:
        model, threads = self.model, self._threads.cores // 2
        # On a shared body, the two halves would overwrite each other's gradient.
        of_critic = self._another_gradient() if model.shared_critic else gradient
        actor = self._network(model.actor, gradient, threads)
        return _Shard(model, actor, self._network(model.critic, of_critic, threads), gradient)

    def _network(self, network: Network, gradient: Array, threads: int) -> _Network:
        if self._is_dense:
            return _DenseNetwork(network, self.model, gradient)
        return ConvNet(network, self.model.flat, threads)

    def _another_gradient(self) -> Array:
        self._others.append(np.zeros_like(self._total))
        return self._others[-1]


class FusedAPPO(FusedPPO, APPO):
    pass
