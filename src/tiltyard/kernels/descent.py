"""Many of PPO's gradient steps in one call, for one dense network without memory."""

import math
from typing import NamedTuple

import numpy as np

from tiltyard.kernels import ppo
from tiltyard.kernels.adam import adam_step, squared_norm
from tiltyard.kernels.dense import backward_pass, forward_pass
from tiltyard.maths.jit import kernel
from tiltyard.specs import Array

f32 = np.float32


class Stepped(NamedTuple):
    """A network, and the stretch of the model's flat memory that Adam moves for it."""

    layers: Array
    activation: int
    start: int
    end: int
    values: Array
    gradient: Array
    mean: Array
    square: Array


@kernel
def descend(
    network: Stepped,
    inputs: Array,  # [minibatches * size, features]
    size: int,
    steps: float,  # that Adam has made so far
    learning_rate: float,
    returns: Array,  # for a critic; an actor is given none
    log_sigma_start: int,
    edges: Array,
    allowed: Array,
    continuous: Array,
    discrete: Array,
    log_prob: Array,
    advantage: Array,
    epsilon: float,
    beta: float,
) -> tuple[float, int]:
    """Return the sum of the minibatches' absolute losses, and how many steps were skipped."""
    layers, activation, start, end, values, gradient, mean, square = network
    width = 0
    for layer in range(len(layers) - 1):
        width += layers[layer, 3]
    hidden, slopes = np.empty(size * width, f32), np.empty(size * width, f32)
    scratch = np.empty(size * width, f32)
    outputs = np.empty((size, layers[-1, 3]), f32)
    delta = np.empty((size, layers[-1, 3]), f32)
    sigmas = slice(log_sigma_start, log_sigma_start + continuous.shape[1])
    total, skipped = 0.0, 0
    for first in range(0, len(inputs), size):
        rows = slice(first, first + size)
        forward_pass(values, layers, activation, inputs[rows], hidden, slopes, outputs)
        if len(returns):
            loss = ppo.value_gradient(outputs, returns[rows], 1 / outputs.size, delta)
        else:
            loss = ppo.policy_gradient(
                outputs,
                values[sigmas],
                edges,
                allowed[rows],
                continuous[rows],
                discrete[rows],
                log_prob[rows],
                advantage[rows],
                epsilon,
                beta,
                1 / size,
                delta,
                gradient[sigmas],
            )
        total += abs(loss)
        backward_pass(values, layers, inputs[rows], hidden, slopes, scratch, delta, gradient)
        own = slice(start, end)
        if math.isfinite(squared_norm(gradient[own])):
            steps += 1
            adam_step(values[own], gradient[own], mean[own], square[own], steps, learning_rate, 1.0)
        else:
            skipped += 1
    return total, skipped
