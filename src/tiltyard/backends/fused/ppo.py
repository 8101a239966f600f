"""PPO's gradient without autograd."""

from functools import partial

import numpy as np

from tiltyard.backends.fused.actor import evaluate
from tiltyard.backends.fused.seeing import SeeingStack
from tiltyard.backends.lanes import Lanes
from tiltyard.backends.models import PPOModel, layout_of, span_of
from tiltyard.backends.seam import PPOBatch, PPOLosses, Sequences
from tiltyard.kernels import ppo
from tiltyard.kernels.recurrent import make_stack
from tiltyard.networks.body import is_dense
from tiltyard.networks.network import Network
from tiltyard.specs import Array


class _DenseNetwork:
    def __init__(self, network: Network, model: PPOModel, gradient: Array) -> None:
        layout = layout_of(network, model.actor.settings)
        self._stack = make_stack(model.flat.values.numpy(), layout)
        self._gradient = gradient

    def evaluate(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return evaluate(self._stack, sequences)

    def backward(self, output_gradient: Array) -> None:
        self._stack.backward(output_gradient, self._gradient)


_Network = _DenseNetwork | SeeingStack


class _Shard:
    """Some of a minibatch's rows, with a gradient of their own."""

    def __init__(self, model: PPOModel, actor: _Network, critic: _Network, gradient: Array) -> None:
        self.actor, self.critic = actor, critic
        self._edges = model.actor.spec.actions.branch_edges
        self._log_sigma = model.flat.values.numpy()[span_of(model.actor.log_sigma)]
        self._log_sigma_gradient = gradient[span_of(model.actor.log_sigma)]

    def learn_policy(self, batch: PPOBatch, rows: slice, epsilon: float, beta: float) -> float:
        head, _ = self.actor.evaluate(_part(batch.sequences, rows, batch.sequences.memory))
        head_gradient = np.empty_like(head)
        loss = ppo.policy_gradient(
            head,
            self._log_sigma,
            self._edges,
            batch.allowed[rows],
            batch.continuous[rows],
            batch.discrete[rows],
            batch.log_prob[rows],
            batch.advantage[rows],
            epsilon,
            beta,
            1 / len(batch.advantage),
            head_gradient,
            self._log_sigma_gradient,
        )
        self.actor.backward(head_gradient)
        return loss

    def learn_values(self, batch: PPOBatch, rows: slice) -> float:
        values, _ = self.critic.evaluate(_part(batch.sequences, rows, batch.critic_memory))
        delta = np.empty_like(values)
        loss = ppo.value_gradient(values, batch.returns[rows], 1 / batch.returns.size, delta)
        self.critic.backward(delta)
        return loss


def _part(sequences: Sequences, rows: slice, memory: Array | None) -> Sequences:
    return Sequences([values[rows] for values in sequences.observations], memory, sequences.lengths)


class FusedPPO:
    """The actor and the critic each take a lane. With more lanes, the rows are split as well."""

    def __init__(self, model: PPOModel, batch_size: int, lanes: Lanes) -> None:
        self.model = model
        self._lanes = lanes
        self._total = model.flat.gradient.numpy()
        self._others: list[Array] = []  # gradients to add to it
        self._critic_only = span_of(model.critic.head) if model.shared_critic else slice(0)
        self._row_work = 2 * span_of(model.actor).stop
        self._policy_loss = self._value_loss = 0.0
        settings = model.actor.settings
        dense = is_dense(model.actor.spec.observations, settings)
        if dense:
            # Rows of one sequence cannot be split.
            count = 2 if settings.memory else lanes.count_for(batch_size * self._row_work)
            self._shards = [self._dense_shard(not index) for index in range(max(count // 2, 1))]
            self._judge = self._shards[0].critic
        else:
            actor, critic = (
                SeeingStack(network, settings, model.flat, lanes.cores // 2)
                for network in (model.actor, model.critic)
            )
            self._shards = [_Shard(model, actor, critic, self._total)]
            self._judge = SeeingStack(model.critic, settings, model.flat, lanes.cores)
        self.suits_descent = dense and not (settings.memory or self._others)

    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return self._judge.evaluate(sequences)

    def head(self, sequences: Sequences) -> Array:
        return self._shards[0].actor.evaluate(sequences)[0]

    def gradient(self, batch: PPOBatch, epsilon: float, beta: float) -> None:
        tasks = []
        size, count = len(batch.advantage), len(self._shards)
        for index, shard in enumerate(self._shards):
            rows = slice(size * index // count, size * (index + 1) // count)
            tasks.append(partial(shard.learn_policy, batch, rows, epsilon, beta))
            tasks.append(partial(shard.learn_values, batch, rows))
        self._total[self._critic_only] = 0
        losses = self._lanes.run(tasks, size * self._row_work)
        for gradient in self._others:
            self._total += gradient
        self._policy_loss += abs(sum(losses[::2]))
        self._value_loss += sum(losses[1::2])

    def take_losses(self) -> PPOLosses:
        losses = PPOLosses(self._policy_loss, self._value_loss)
        self._policy_loss = self._value_loss = 0.0
        return losses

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
