"""PPO's losses, with their gradients at the networks' outputs."""

import math

import numpy as np

from tiltyard.kernels.actions import HALF_LOG_TWO_PI, branch_log_probs
from tiltyard.kernels.jit import kernel, large_kernel
from tiltyard.specs import Array


@kernel
def _clipped(log_ratio: float, advantage: float, epsilon: float) -> tuple[float, float]:
    """One component's loss, and its derivative by the log-probability."""
    ratio = math.exp(log_ratio)
    free = ratio * advantage
    clipped = min(max(ratio, 1 - epsilon), 1 + epsilon) * advantage
    if clipped < free:
        return -clipped, 0.0
    return -free, -free


@kernel
def _continuous_part(
    head: Array,
    log_sigma: Array,
    actions: Array,  # [N, A]
    log_sigma_gradient: Array,  # out
    acting_log_prob: Array,  # [N, components]
    advantage: Array,
    epsilon: float,
    beta: float,
    weight: float,  # of one row in the minibatch's mean
    head_gradient: Array,  # out, the first A columns
) -> float:
    rows, size = actions.shape
    share = weight / acting_log_prob.shape[1]
    loss = 0.0
    for i in range(size):
        precision = math.exp(-log_sigma[i])
        spread_gradient = -beta * weight * rows / size
        for row in range(rows):
            z = (actions[row, i] - head[row, i]) * precision
            log_prob = -0.5 * z * z - log_sigma[i] - HALF_LOG_TWO_PI
            part, slope = _clipped(log_prob - acting_log_prob[row, i], advantage[row], epsilon)
            loss += share * part
            head_gradient[row, i] = share * slope * z * precision
            spread_gradient += share * slope * (z * z - 1)
        log_sigma_gradient[i] = spread_gradient
    return loss


@kernel
def _discrete_part(
    log_probs: Array,  # [N, choices]
    allowed: Array,
    edges: Array,
    chosen: Array,  # [N, branches]
    acting_log_prob: Array,  # [N, components]
    advantage: Array,
    epsilon: float,
    beta: float,
    weight: float,
    head_gradient: Array,  # out, the last columns
) -> float:
    rows, branches = chosen.shape
    first_logit = head_gradient.shape[1] - log_probs.shape[1]
    first_component = acting_log_prob.shape[1] - branches
    share = weight / acting_log_prob.shape[1]
    probabilities = np.empty(log_probs.shape[1])
    loss = 0.0
    for row in range(rows):
        line = log_probs[row]
        for branch in range(branches):
            low, high = edges[branch], edges[branch + 1]
            pick = low + chosen[row, branch]
            log_ratio = float(line[pick]) - acting_log_prob[row, first_component + branch]
            part, slope = _clipped(np.float64(log_ratio), advantage[row], epsilon)
            loss += share * part
            entropy = 0.0
            for i in range(low, high):
                probabilities[i] = math.exp(line[i])
                entropy -= probabilities[i] * line[i]
            for i in range(low, high):
                gradient = share * slope * ((1.0 if i == pick else 0.0) - probabilities[i])
                gradient += beta * weight * probabilities[i] * (line[i] + entropy)
                head_gradient[row, first_logit + i] = gradient if allowed[row, i] else 0.0
    return loss


@large_kernel
def policy_gradient(
    head: Array,
    log_sigma: Array,
    edges: Array,
    allowed: Array,
    continuous: Array,
    discrete: Array,
    acting_log_prob: Array,
    advantage: Array,
    epsilon: float,
    beta: float,
    weight: float,  # of one row in the minibatch's mean
    head_gradient: Array,  # out
    log_sigma_gradient: Array,  # out
) -> float:
    """Return these rows' share of the policy loss, without the entropy bonus."""
    shared = (acting_log_prob, advantage, epsilon, beta, weight, head_gradient)
    loss = _continuous_part(head, log_sigma, continuous, log_sigma_gradient, *shared)
    if len(edges) > 1:
        log_probs = branch_log_probs(head, allowed, edges)
        loss += _discrete_part(log_probs, allowed, edges, discrete, *shared)
    return loss


@kernel
def value_gradient(values: Array, returns: Array, weight: float, gradient: Array) -> float:
    """Of half the squared error, each term with this weight. Return the whole error."""
    loss = 0.0
    for row in range(len(values)):
        for signal in range(values.shape[1]):
            error = values[row, signal] - returns[row, signal]
            gradient[row, signal] = weight * error
            loss += weight * error * error
    return loss
