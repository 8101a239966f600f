"""The arithmetic of dsac without autograd. `algorithms.dsac` is the reference.

A critic's output is taken as [N * signals, ATOMS].
"""

import math
from functools import partial

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.algorithms.dsac import (
    ATOMS,
    DSAC,
    LARGEST_RETURN,
    REVIVAL,
    SUPPORT,
    TEMPERATURE_PACE,
    DSACBatch,
)
from tiltyard.fused.conv_net import layout_of
from tiltyard.fused.sac_losses import continuous_policy_gradient, polyak_update, squashed_sample
from tiltyard.fused.stack import Stack, joined
from tiltyard.kernels.actions import branch_log_probs
from tiltyard.kernels.activations import exp
from tiltyard.kernels.jit import kernel
from tiltyard.networks.model import span_of
from tiltyard.specs import Array

f32 = np.float32


class FusedDSAC(DSAC):
    """The actor and each critic can take a thread."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = self.model
        self._values, self._gradient = model.flat.values.numpy(), model.flat.gradient.numpy()
        self._target_values = model.target_flat.values.numpy()
        self._average_values = model.average_flat.values.numpy()
        self._actor = Stack(self._values, layout_of(model.actor))
        self._targets = [Stack(self._target_values, layout_of(q)) for q in model.targets]
        # Each critic runs twice, perhaps at once: on the action taken, and on a fresh one.
        self._critics, self._fresh_critics = (
            [Stack(self._values, layout_of(q)) for q in model.critics] for _ in range(2)
        )
        self._temperatures = span_of(model.log_temperatures)
        self._edges = self._actions.branch_edges
        self._row_work = layout_of(model.critics[0]).weights
        self._loss_sums, self._value_sums = self.loss_sums.numpy(), self.value_sums.numpy()

    def gradient(self, batch: DSACBatch) -> None:
        threads, rows = self._setup.thread_pool, len(batch.rewards)
        following = joined(batch.next_observations)
        _, _, action, _ = self._act(following, batch.next_allowed, batch.next_noise)
        tasks = [partial(_distributions, q, joined([following, action])) for q in self._targets]
        one, other = threads.run(tasks, 2 * rows * self._row_work)
        target = _target(one, other, self.pessimism, batch.rewards.ravel(), batch.discounts.ravel())
        self._value_sums += (target @ SUPPORT).reshape(rows, -1).sum(axis=0) / rows

        inputs = joined([*batch.observations, batch.actions])
        learners = [
            partial(self._learn_policy, batch),
            *(partial(self._learn_q, critic, inputs, target) for critic in self._critics),
        ]
        self._loss_sums += threads.run(learners, 3 * rows * self._row_work)

    def polyak_update(self, tau: float, averaging: float) -> None:
        polyak_update(self._target_values, self._values[self.model.critic_span], tau)
        polyak_update(self._average_values, self._values[self.model.actor_span], averaging)

    def _act(self, inputs: Array, allowed: Array, noise: Array) -> tuple[Array, ...]:
        """The head, the choices' log-probabilities, an action, and its continuous part's."""
        head = self._actor.forward(inputs)
        log_probs = branch_log_probs(head, allowed, self._edges)
        return head, log_probs, *_fresh_action(head, log_probs, self._edges, noise)

    def _learn_q(self, critic: Stack, inputs: Array, target: Array) -> float:
        logits = critic.forward(inputs)
        loss = _cross_entropy(logits.reshape(-1, ATOMS), target)
        critic.backward(logits, self._gradient)
        return loss

    def _learn_policy(self, batch: DSACBatch) -> float:
        rows, continuous = self._actor_rows(len(batch.rewards)), self._actions.continuous
        inputs = joined([values[:rows] for values in batch.observations])
        allowed, noise = batch.allowed[:rows], batch.noise[:rows]
        head, log_probs, action, log_prob = self._act(inputs, allowed, noise)
        weights = self.scales / self.scales.sum()
        value, slope = 0.0, np.zeros((rows, continuous), f32)
        for critic in self._fresh_critics if continuous else ():
            outputs = _distributions(critic, joined([inputs, action]))
            value += _value_gradient(outputs, weights / -f32(2 * rows))
            slope += critic.input_gradient(outputs.reshape(rows, -1), inputs.shape[1])[
                :, :continuous
            ]
        scores = np.empty_like(log_probs)
        for first, critic in enumerate(self._fresh_critics[: rows if scores.size else 0]):
            each = _with_each_choice(
                inputs[first::2].copy(), action[first::2].copy(), self._kept, self._codes
            )
            means = (_distributions(critic, each) @ SUPPORT).reshape(
                -1, scores.shape[1], len(weights)
            )
            scores[first::2] = means @ weights

        temperatures = np.exp(TEMPERATURE_PACE * self._values[self._temperatures])
        entropy, delta = np.zeros_like(temperatures), np.empty_like(head)
        entropy[0] = -log_prob.sum() / rows
        normal, push = noise[:, :continuous].copy(), action[:, :continuous].copy()
        continuous_policy_gradient(
            head, normal, push, slope, float(temperatures[0]), 1 / rows, delta
        )
        loss = _branch_gradient(
            log_probs, allowed, self._edges, scores, temperatures, entropy, delta
        )
        self._actor.backward(delta, self._gradient)
        self._gradient[self._temperatures] = (
            entropy - batch.target_entropy[:rows].sum(axis=0) / rows
        )
        return loss + value - float(entropy @ temperatures)


def _distributions(critic: Stack, inputs: Array) -> Array:
    return _softmax(critic.forward(inputs).reshape(-1, ATOMS))


@kernel
def _fresh_action(head: Array, log_probs: Array, edges: Array, noise: Array) -> tuple[Array, Array]:
    size = noise.shape[1] - log_probs.shape[1]
    action, log_prob = np.zeros_like(noise), np.empty((len(noise), 1), f32)
    squashed_sample(head, noise[:, :size].copy(), action, log_prob)
    for row in range(len(noise)):
        for branch in range(len(edges) - 1):
            pick = edges[branch]
            for i in range(pick + 1, edges[branch + 1]):
                if (
                    log_probs[row, i] + noise[row, size + i]
                    > log_probs[row, pick] + noise[row, size + pick]
                ):
                    pick = i
            action[row, size + pick] = 1
    return action, log_prob


@kernel
def _with_each_choice(inputs: Array, action: Array, kept: Array, codes: Array) -> Array:
    """A critic's inputs, [N * choices, *]."""
    width, choices = inputs.shape[1], len(codes)
    each = np.empty((len(inputs) * choices, width + action.shape[1]), f32)
    for index in range(len(each)):
        row, choice = divmod(index, choices)
        seen, done = each[index, :width], each[index, width:]
        for i in range(width):
            seen[i] = inputs[row, i]
        for i in range(len(done)):
            done[i] = action[row, i] * kept[choice, i] + codes[choice, i]
    return each


@kernel
def _softmax(logits: Array) -> Array:
    """The logits are left as log-probabilities."""
    for row in range(len(logits)):
        peak = logits[row, 0]
        for i in range(ATOMS):
            peak = logits[row, i] if logits[row, i] > peak else peak
        for i in range(ATOMS):
            logits[row, i] -= peak
    powers = np.empty_like(logits)
    flat, flat_logits = powers.ravel(), logits.ravel()
    for i in range(len(flat)):  # one long loop vectorises best
        flat[i] = exp(flat_logits[i])
    for row in range(len(logits)):
        total = f32(0)
        for i in range(ATOMS):
            total += powers[row, i]
        log_total = math.log(total)
        for i in range(ATOMS):
            powers[row, i] /= total
            logits[row, i] -= log_total
    return powers


@kernel
def _mean(probabilities: Array) -> np.float32:
    total = f32(0)
    for i in range(ATOMS):
        total += probabilities[i] * SUPPORT[i]
    return total


@kernel
def _target(one: Array, other: Array, pessimism: float, rewards: Array, discounts: Array) -> Array:
    target, per_atom = np.zeros_like(one), f32((ATOMS - 1) / (2 * LARGEST_RETURN))
    for row in range(len(one)):
        share = f32(pessimism if _mean(one[row]) <= _mean(other[row]) else 1 - pessimism)
        step = discounts[row]
        start = (rewards[row] + (f32(1) - step) * f32(LARGEST_RETURN)) * per_atom
        if not math.isfinite(start):  # it must not become an index
            target[row, 0] = np.nan
            continue
        for i in range(ATOMS):
            place = min(max(start + step * f32(i), f32(0)), f32(ATOMS - 1))
            lower = min(np.int32(place), np.int32(ATOMS - 2))
            probability = share * one[row, i] + (f32(1) - share) * other[row, i]
            upper_share = probability * (place - f32(lower))
            target[row, np.uint32(lower)] += probability - upper_share
            target[row, np.uint32(lower + 1)] += upper_share
    return target


@kernel
def _cross_entropy(logits: Array, target: Array) -> float:
    """Return the loss, and replace the logits by their gradient."""
    probabilities, wanted, flat = _softmax(logits).ravel(), target.ravel(), logits.ravel()
    weight, loss = f32(1 / len(logits)), f32(0)
    for i in range(len(flat)):
        loss -= wanted[i] * flat[i]
        flat[i] = weight * (probabilities[i] - wanted[i])
    return float(loss * weight)


@kernel
def _value_gradient(probabilities: Array, weights: Array) -> float:
    """Return the sum of the weighted values, and replace these by its gradient at the logits."""
    total = 0.0
    for row in range(len(probabilities)):
        mean, weight = _mean(probabilities[row]), weights[row % len(weights)]
        total += weight * mean
        for i in range(ATOMS):
            probabilities[row, i] *= weight * (SUPPORT[i] - mean)
    return total


@kernel
def _branch_gradient(
    log_probs: Array,
    allowed: Array,
    edges: Array,
    scores: Array,  # [N, choices] each one's value
    temperatures: Array,  # [1 + branches]
    entropy: Array,  # likewise; each branch's mean is added
    head_gradient: Array,  # out, the last columns
) -> float:
    """Return the choices' part of the loss, but for their entropy."""
    rows, choices = scores.shape
    first_logit, loss = head_gradient.shape[1] - choices, 0.0
    for row in range(rows):
        for branch in range(len(edges) - 1):
            for i in range(edges[branch], edges[branch + 1]):
                loss -= math.exp(log_probs[row, i]) * scores[row, i] / rows
                scores[row, i] /= temperatures[1 + branch]
    best = branch_log_probs(scores, allowed, edges)
    for row in range(rows):
        for branch in range(len(edges) - 1):
            weight, divergence = temperatures[1 + branch] / rows, 0.0
            for i in range(edges[branch], edges[branch + 1]):
                divergence += math.exp(log_probs[row, i]) * (log_probs[row, i] - best[row, i])
            for i in range(edges[branch], edges[branch + 1]):
                chance, wanted = math.exp(log_probs[row, i]), math.exp(best[row, i])
                entropy[1 + branch] -= chance * log_probs[row, i] / rows
                loss -= REVIVAL * weight * wanted * log_probs[row, i]
                slope = chance * (log_probs[row, i] - best[row, i] - divergence)
                slope += REVIVAL * (chance - wanted)
                head_gradient[row, first_logit + i] = weight * slope if allowed[row, i] else 0.0
    return loss
