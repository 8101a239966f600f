"""SAC's gradient for dense networks."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tiltyard.backends.fused.actor import evaluate
from tiltyard.backends.lanes import Lanes
from tiltyard.backends.models import SACModel, layout_of, span_of
from tiltyard.backends.seam import SACBatch, SACLosses, Sequences
from tiltyard.kernels import sac
from tiltyard.kernels.actions import branch_log_probs
from tiltyard.kernels.adam import follow
from tiltyard.kernels.dense import joined
from tiltyard.kernels.recurrent import make_stack
from tiltyard.specs import Array


class _Fresh(NamedTuple):
    """What the present policy would do in a minibatch's states."""

    head: Array
    actions: Array  # [N, A]
    q_inputs: Array  # the observations, then those actions
    log_probs: Array  # [N, choices]
    probabilities: Array  # [N, choices], or ones [N, 1] without branches
    negative_entropy: Array  # [N, 1 + branches]


class FusedSAC:
    def __init__(self, model: SACModel, lanes: Lanes) -> None:
        values, settings = model.flat.values.numpy(), model.actor.settings
        self._model = model
        self._gradient = model.flat.gradient.numpy()
        self._actions = model.actor.spec.actions
        self._edges = self._actions.branch_edges
        # Each Q runs twice, perhaps at once: on the action taken, and on a fresh one.
        self._actor, self._critic, self._q1, self._q2, self._fresh_q1, self._fresh_q2 = (
            make_stack(values, layout_of(network, settings))
            for network in (model.actor, model.critic, model.q1, model.q2, model.q1, model.q2)
        )
        self._critic_values = values[span_of(model.critic)]
        self._target_values = model.target_flat.values.numpy()
        self._target = make_stack(self._target_values, layout_of(model.target, settings))
        self._log_coefficients = values[span_of(model.log_coefficients)]
        self._coefficient_gradient = self._gradient[span_of(model.log_coefficients)]
        self._lanes = lanes
        self._row_work = 4 * layout_of(model.q1, settings).weights
        self._losses = np.zeros(len(SACLosses._fields))

    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return evaluate(self._critic, sequences)

    def gradient(self, batch: SACBatch) -> None:
        inputs = joined(batch.sequences.observations)
        tasks = [
            partial(self._learn_policy_and_value, inputs, batch),
            partial(self._learn_q, inputs, batch),
        ]
        work = len(inputs) * self._row_work
        (policy, value, mean_value), (q1, q2) = self._lanes.run(tasks, work)
        self._losses += (policy, value, q1, q2, mean_value)

    def follow(self, tau: float) -> None:
        follow(self._target_values, self._critic_values, tau)

    def take_losses(self) -> SACLosses:
        losses = SACLosses(*self._losses.tolist())
        self._losses[:] = 0
        return losses

    def _learn_q(self, inputs: Array, batch: SACBatch) -> tuple[float, ...]:
        target, _ = evaluate(self._target, batch.following)
        if batch.following_rows is not None:
            target = target[batch.following_rows]
        target *= batch.discounts
        target += batch.rewards
        q_inputs = joined([inputs, batch.continuous])
        losses = []
        for network in (self._q1, self._q2):
            q = self._by_signal(network.forward(q_inputs, None, batch.sequences.lengths))
            gradient = np.zeros(q.shape, np.float32)
            losses.append(
                sac.q_gradient(q, target, batch.discrete, self._edges, 1 / len(q), gradient)
            )
            network.backward(gradient.reshape(len(q), -1), self._gradient)
        return tuple(losses)

    def _learn_policy_and_value(self, inputs: Array, batch: SACBatch) -> tuple[float, ...]:
        model, lengths = self._model, batch.sequences.lengths
        fresh = self._sample(inputs, batch)
        coefficients = np.exp(self._log_coefficients)
        q1 = self._by_signal(self._fresh_q1.forward(fresh.q_inputs, None, lengths))
        q2 = self._by_signal(self._fresh_q2.forward(fresh.q_inputs, None, lengths))

        entropy_cost = fresh.negative_entropy @ (coefficients * model.entropy_shares)
        target = np.empty(batch.rewards.shape, np.float32)
        branches = len(self._actions.branches)
        sac.soft_value(q1, q2, fresh.probabilities, branches, entropy_cost, target)
        error = self._critic.forward(inputs, batch.critic_memory, lengths)
        mean_value = float(error.sum()) / error.size
        error -= target
        value_loss = 0.5 * float(np.vdot(error, error)) / error.size
        error *= 1 / error.size
        self._critic.backward(error, self._gradient)

        mean_negative_entropy = fresh.negative_entropy.sum(axis=0) / len(inputs)
        shortfall = mean_negative_entropy + model.target_entropy
        self._coefficient_gradient[:] = -shortfall * model.entropy_shares
        gain = self._learn_policy(fresh, q1, coefficients, batch)
        return float(mean_negative_entropy @ coefficients) - gain, value_loss, mean_value

    def _sample(self, inputs: Array, batch: SACBatch) -> _Fresh:
        head = self._actor.forward(inputs, batch.sequences.memory, batch.sequences.lengths)
        actions = np.empty_like(batch.noise)
        negative_entropy = np.empty((len(head), len(self._edges)), np.float32)
        sac.squashed_sample(head, batch.noise, actions, negative_entropy)
        if self._actions.branches:
            log_probs = branch_log_probs(head, batch.allowed, self._edges)
            probabilities = np.exp(log_probs)
            by_choice = probabilities * log_probs
            negative_entropy[:, 1:] = np.add.reduceat(by_choice, self._edges[:-1], axis=1)
        else:
            log_probs = np.empty((len(head), 0), np.float32)
            probabilities = np.ones((len(head), 1), np.float32)
        q_inputs = joined([inputs, actions])
        return _Fresh(head, actions, q_inputs, log_probs, probabilities, negative_entropy)

    def _learn_policy(
        self, fresh: _Fresh, q1: Array, coefficients: Array, batch: SACBatch
    ) -> float:
        """Return the part of the policy's objective that comes from Q."""
        rows, signals, _ = q1.shape
        continuous, branches = self._actions.continuous, self._actions.branches
        kinds = bool(continuous) + bool(branches)  # each kind of action adds Q to the loss once
        q = q1.sum(axis=1) * (kinds / signals)
        head_gradient = np.empty_like(fresh.head)
        if continuous:
            q_gradient = np.concatenate([fresh.probabilities] * signals, axis=1)
            q_gradient *= -kinds / (signals * rows)
            first_action = fresh.q_inputs.shape[1] - continuous
            sac.continuous_policy_gradient(
                fresh.head,
                batch.noise,
                fresh.actions,
                self._fresh_q1.input_gradient(q_gradient, first_action),
                float(coefficients[0]),
                1 / rows,
                head_gradient,
            )
        if branches:
            sac.discrete_policy_gradient(
                fresh.log_probs,
                fresh.probabilities,
                batch.allowed,
                self._edges,
                q,
                coefficients[1:],
                1 / rows,
                head_gradient,
            )
        self._actor.backward(head_gradient, self._gradient)
        gain: float = float(np.vdot(q, fresh.probabilities)) / rows
        return gain

    def _by_signal(self, q: Array) -> Array:
        return q.reshape(len(q), self._model.signals, -1)
