"""Products of a few rows with a matrix too large for the cache, in one pass from start to end.

BLAS would repack the matrix first, and blocks of several lines would defeat the prefetcher.
"""

import numpy as np

from tiltyard.maths.jit import kernel
from tiltyard.specs import Array

FEW_ROWS = 6  # with more, BLAS is the faster
f32 = np.float32


@kernel
def wide_outputs(inputs: Array, weight: Array, bias: Array) -> Array:
    """inputs @ weight.T + bias"""
    outputs = np.empty((len(inputs), len(weight)), f32)
    for line in range(len(weight)):
        for row in range(len(inputs)):
            total = f32(0)
            for i in range(weight.shape[1]):
                total += inputs[row, i] * weight[line, i]
            outputs[row, line] = total + bias[line]
    return outputs


@kernel
def wide_input_gradient(delta: Array, weight: Array) -> Array:
    """delta @ weight"""
    gradient = np.zeros((len(delta), weight.shape[1]), f32)
    for line in range(len(weight)):
        for row in range(len(delta)):
            factor = delta[row, line]
            for i in range(weight.shape[1]):
                gradient[row, i] += factor * weight[line, i]
    return gradient
