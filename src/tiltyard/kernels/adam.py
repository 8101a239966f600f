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
def _unbiased(step: float, learning_rate: float) -> tuple[np.float32, np.float32]:
    return f32(learning_rate / (1 - BETAS[0] ** step)), f32(1 / np.sqrt(1 - BETAS[1] ** step))


@kernel
def _moved(
    g: np.float32, mean: np.float32, square: np.float32, rate: np.float32, unbias: np.float32
) -> tuple[np.float32, np.float32, np.float32]:
    """One parameter's descent and new moments (Kingma and Ba 2015, algorithm 1)."""
    m = f32(BETAS[0]) * mean + f32(1 - BETAS[0]) * g
    v = f32(BETAS[1]) * square + f32(1 - BETAS[1]) * g * g
    # The moments of an unused input decay into denormal numbers, which are very slow.
    return (
        rate * m / (np.sqrt(v) * unbias + f32(EPSILON)),
        m if abs(m) > f32(1e-30) else f32(0),
        v if v > f32(1e-30) else f32(0),
    )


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
    rate, unbias = _unbiased(step, learning_rate)
    scale = f32(gradient_scale)
    for i in range(len(values)):
        descent, mean[i], square[i] = _moved(gradient[i] * scale, mean[i], square[i], rate, unbias)
        values[i] -= descent


@kernel
def factored_adam_step(
    values: Array,  # [rows, columns], as are the moments
    left: Array,  # [terms, rows]
    right: Array,  # [terms, columns]
    mean: Array,
    square: Array,
    first_row: int,
    end_row: int,
    step: float,
    learning_rate: float,
    gradient_scale: float,
) -> None:
    """For the gradient left.T @ right, of which only one row at a time ever exists."""
    rate, unbias = _unbiased(step, learning_rate)
    gradient = np.zeros(values.shape[1], f32)
    for row in range(np.uint64(first_row), np.uint64(end_row)):
        for term in range(len(left)):
            factor = left[term, row] * f32(gradient_scale)
            for i in range(len(gradient)):
                gradient[i] += factor * right[term, i]
        for i in range(len(gradient)):
            moved = _moved(gradient[i], mean[row, i], square[row, i], rate, unbias)
            descent, mean[row, i], square[row, i] = moved
            values[row, i] -= descent
            gradient[i] = 0


@kernel
def follow(target: Array, source: Array, tau: float) -> None:
    rate = f32(tau)
    for i in range(len(target)):
        target[i] += rate * (source[i] - target[i])
