"""PPO's gradient for dense networks."""

from functools import partial

import numpy as np

from tiltyard.backends.fused.actor import evaluate
from tiltyard.backends.lanes import Lanes
from tiltyard.backends.models import PPOModel, layout_of, span_of
from tiltyard.backends.seam import PPOBatch, PPOLosses, Sequences
from tiltyard.kernels import ppo
from tiltyard.kernels.dense import joined
from tiltyard.kernels.recurrent import make_stack
from tiltyard.specs import Array


class _Shard:
    """Some of a minibatch's rows, with a gradient of their own."""

    def __init__(self, model: PPOModel, gradient: Array) -> None:
        values = model.flat.values.numpy()
        settings = model.actor.settings
        self.gradient = gradient
        # On a shared body, the two halves would overwrite each other's gradient.
        self.critic_gradient = np.zeros_like(gradient) if model.shared_critic else gradient
        self.actor = make_stack(values, layout_of(model.actor, settings))
        self.critic = make_stack(values, layout_of(model.critic, settings))
        self._edges = model.actor.spec.actions.branch_edges
        self._log_sigma = values[span_of(model.actor.log_sigma)]
        self._log_sigma_gradient = gradient[span_of(model.actor.log_sigma)]

    def learn_policy(
        self, inputs: Array, batch: PPOBatch, rows: slice, epsilon: float, beta: float
    ) -> float:
        head = self.actor.forward(inputs[rows], batch.sequences.memory, batch.sequences.lengths)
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
            1 / len(inputs),
            head_gradient,
            self._log_sigma_gradient,
        )
        self.actor.backward(head_gradient, self.gradient)
        return loss

    def learn_values(self, inputs: Array, batch: PPOBatch, rows: slice) -> float:
        returns = batch.returns
        values = self.critic.forward(inputs[rows], batch.critic_memory, batch.sequences.lengths)
        delta = np.empty_like(values)
        loss = ppo.value_gradient(values, returns[rows], 1 / returns.size, delta)
        self.critic.backward(delta, self.critic_gradient)
        return loss


class FusedPPO:
    """The actor and the critic each take a lane. With more lanes, the rows are split as well."""

    def __init__(self, model: PPOModel, batch_size: int, lanes: Lanes) -> None:
        gradient = model.flat.gradient.numpy()
        layout = layout_of(model.actor, model.actor.settings)
        self._row_work = 2 * layout.weights
        # Rows of one sequence cannot be split.
        count = 2 if layout.is_recurrent else lanes.count_for(batch_size * self._row_work)
        self._lanes = lanes
        self._shards = [_Shard(model, gradient)]
        self._shards += [_Shard(model, np.zeros_like(gradient)) for _ in range(count // 2 - 1)]
        self._others = [shard.gradient for shard in self._shards[1:]]
        self._critic_only = slice(0)
        if model.shared_critic:
            self._others += [shard.critic_gradient for shard in self._shards]
            self._critic_only = span_of(model.critic.head)
        self._policy_loss = self._value_loss = 0.0
        self.model = model
        self.has_independent_halves = not (layout.is_recurrent or self._others)

    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return evaluate(self._shards[0].critic, sequences)

    def head(self, sequences: Sequences) -> Array:
        return evaluate(self._shards[0].actor, sequences)[0]

    def gradient(self, batch: PPOBatch, epsilon: float, beta: float) -> None:
        inputs = joined(batch.sequences.observations)
        tasks = []
        size, count = len(inputs), len(self._shards)
        for index, shard in enumerate(self._shards):
            rows = slice(size * index // count, size * (index + 1) // count)
            tasks.append(partial(shard.learn_policy, inputs, batch, rows, epsilon, beta))
            tasks.append(partial(shard.learn_values, inputs, batch, rows))
        total = self._shards[0].gradient
        total[self._critic_only] = 0
        losses = self._lanes.run(tasks, size * self._row_work)
        for gradient in self._others:
            total += gradient
        self._policy_loss += abs(sum(losses[::2]))
        self._value_loss += sum(losses[1::2])

    def take_losses(self) -> PPOLosses:
        losses = PPOLosses(self._policy_loss, self._value_loss)
        self._policy_loss = self._value_loss = 0.0
        return losses
