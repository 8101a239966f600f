"""Single passes over flat parameter memory."""

import numpy as np

from tiltyard.maths.jit import kernel
from tiltyard.specs import Array

BETAS = (0.9, 0.999)
EPSILON = 1e-8
f32 = np.float32


@kernel
def squared_norm(values: Array) -> float:
    total = f32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return float(total)


@kernel
def adam_step(
    values: Array,
    gradient: Array,
    mean: Array,
    square: Array,
    step: float,  # counts from 1
    learning_rate: float,
    gradient_scale: float,
) -> None:
    """Kingma and Ba 2015, algorithm 1."""
    rate = f32(learning_rate / (1 - BETAS[0] ** step))
    unbias = f32(1 / np.sqrt(1 - BETAS[1] ** step))
    scale = f32(gradient_scale)
    for i in range(len(values)):
        g = gradient[i] * scale
        m = f32(BETAS[0]) * mean[i] + f32(1 - BETAS[0]) * g
        v = f32(BETAS[1]) * square[i] + f32(1 - BETAS[1]) * g * g
        # The moments of an unused input decay into denormal numbers, which are very slow.
        mean[i] = m if abs(m) > f32(1e-30) else f32(0)
        square[i] = v if v > f32(1e-30) else f32(0)
        values[i] -= rate * m / (np.sqrt(v) * unbias + f32(EPSILON))


@kernel
def follow(target: Array, source: Array, tau: float) -> None:
    rate = f32(tau)
    for i in range(len(target)):
        target[i] += rate * (source[i] - target[i])
