"""SAC's losses, with their gradients at the networks' outputs. dsac shares some.

A Q network's output is [N, signals, choices], with one choice if there are no branches.
`weight` is that of one row in the minibatch's mean.
"""

import math

import numpy as np

from tiltyard.kernels.actions import HALF_LOG_TWO_PI, LOG_SIGMA_MAX, LOG_SIGMA_MIN
from tiltyard.kernels.jit import kernel
from tiltyard.specs import Array

f32 = np.float32


@kernel
def squashed_sample(head: Array, noise: Array, actions: Array, log_prob: Array) -> None:
    """Fill `actions` [N, A] and put their summed log-probability in `log_prob[:, 0]`."""
    rows, size = noise.shape
    for row in range(rows):
        total = 0.0
        for i in range(size):
            spread = min(max(head[row, size + i], LOG_SIGMA_MIN), LOG_SIGMA_MAX)
            value = head[row, i] + math.exp(spread) * noise[row, i]
            decay = math.exp(-2 * abs(value))
            actions[row, i] = math.copysign((1 - decay) / (1 + decay), value)
            log_slope = 2 * (math.log(2 / (1 + decay)) - abs(value))  # log(1 - tanh**2)
            total += -0.5 * noise[row, i] ** 2 - spread - HALF_LOG_TWO_PI - log_slope
        log_prob[row, 0] = total


@kernel
def q_gradient(
    q: Array, target: Array, chosen: Array, edges: Array, weight: float, gradient: Array
) -> float:
    """Regress the taken action's value on `target` [N, signals]. `gradient` starts as zeros."""
    rows, signals = target.shape
    branches = chosen.shape[1]
    parts = max(branches, 1)
    loss = 0.0
    for row in range(rows):
        for signal in range(signals):
            error = -np.float64(target[row, signal])
            for branch in range(parts):
                pick = edges[branch] + chosen[row, branch] if branches else 0
                error += q[row, signal, pick] / parts
            loss += 0.5 * error * error * weight / signals
            for branch in range(parts):
                pick = edges[branch] + chosen[row, branch] if branches else 0
                gradient[row, signal, pick] = error * weight / (signals * parts)
    return loss


@kernel
def soft_value(
    q1: Array,
    q2: Array,
    probabilities: Array,  # [N, choices], or ones [N, 1] without branches
    branches: int,
    entropy_cost: Array,  # [N]
    value: Array,  # [N, signals] out
) -> None:
    rows, signals, choices = q1.shape
    for row in range(rows):
        for signal in range(signals):
            first = second = 0.0
            for i in range(choices):
                first += probabilities[row, i] * q1[row, signal, i]
                second += probabilities[row, i] * q2[row, signal, i]
            value[row, signal] = min(first, second) / max(branches, 1) - entropy_cost[row]


@kernel
def continuous_policy_gradient(
    head: Array,
    noise: Array,
    actions: Array,
    action_gradient: Array,  # [N, A] of the loss, by way of Q
    coefficient: float,
    weight: float,
    head_gradient: Array,  # out, the first 2A columns
) -> None:
    rows, size = noise.shape
    for row in range(rows):
        for i in range(size):
            action, spread = actions[row, i], head[row, size + i]
            slope = action_gradient[row, i] * (1 - action * action)
            slope += weight * coefficient * 2 * action
            head_gradient[row, i] = slope
            if LOG_SIGMA_MIN <= spread <= LOG_SIGMA_MAX:
                by_spread = slope * math.exp(spread) * noise[row, i] - weight * coefficient
                head_gradient[row, size + i] = by_spread
            else:
                head_gradient[row, size + i] = 0


@kernel
def discrete_policy_gradient(
    log_probs: Array,
    probabilities: Array,
    allowed: Array,
    edges: Array,
    q: Array,  # [N, choices], averaged over signals and weighted as in the loss
    coefficients: Array,  # [branches]
    weight: float,
    head_gradient: Array,  # out, the last columns
) -> None:
    first_logit = head_gradient.shape[1] - q.shape[1]
    for row in range(len(q)):
        for branch in range(len(coefficients)):
            low, high = edges[branch], edges[branch + 1]
            expected = 0.0
            for i in range(low, high):
                cost = coefficients[branch] * log_probs[row, i] - q[row, i]
                expected += probabilities[row, i] * cost
            for i in range(low, high):
                cost = coefficients[branch] * log_probs[row, i] - q[row, i]
                gradient = weight * probabilities[row, i] * (cost - expected)
                head_gradient[row, first_logit + i] = gradient if allowed[row, i] else 0.0


@kernel
def polyak_update(target: Array, source: Array, tau: float) -> None:
    rate = f32(tau)
    for i in range(len(target)):
        target[i] += rate * (source[i] - target[i])
