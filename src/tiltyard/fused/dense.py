"""Dense layers over flat parameter memory, with one pass between products."""

from typing import NamedTuple

import numpy as np

from tiltyard.kernels.activations import activate
from tiltyard.kernels.jit import kernel, large_kernel
from tiltyard.kernels.matmul import linear, linear_gradients, linear_input_gradient
from tiltyard.specs import Array

f32 = np.float32


class Dense(NamedTuple):
    """`stack.Layers` in which every layer but the last has the activation."""

    parameters: Array
    layers: Array
    activation: int
    work: Array  # [3, *] the hidden values, their slopes, and scratch

    def forward(self, inputs: Array, memory: Array, lengths: Array, outputs: Array) -> None:
        forward_pass(self.parameters, self.layers, self.activation, self.work, inputs, outputs)

    def backward(
        self, inputs: Array, lengths: Array, delta: Array, gradient: Array, input_gradient: Array
    ) -> None:
        backward_pass(
            self.parameters, self.layers, self.work, inputs, delta, gradient, input_gradient
        )


def make_dense(parameters: Array, layers: Array, activation: int, rows: int) -> Dense:
    work = np.empty((3, rows * int(layers[:-1, 3].sum())), f32)
    return Dense(parameters, layers, activation, work)


@kernel
def matrix_at(flat: Array, offset: int, rows: int, columns: int) -> Array:
    return flat[offset : offset + rows * columns].reshape((rows, columns))


@large_kernel
def forward_pass(
    parameters: Array, layers: Array, activation: int, work: Array, inputs: Array, outputs: Array
) -> None:
    hidden, slopes = work[0], work[1]
    rows, last, start = len(inputs), len(layers) - 1, np.int64(0)
    for layer in range(len(layers)):
        weight, bias, fan_in, width = (
            layers[layer, 0],
            layers[layer, 1],
            layers[layer, 2],
            layers[layer, 3],
        )
        values = outputs if layer == last else matrix_at(hidden, int(start), rows, width)
        matrix = matrix_at(parameters, weight, width, fan_in)
        linear(inputs, matrix, parameters[bias : bias + width], values)
        if layer < last:
            end = start + rows * width
            activate(activation, hidden[start:end], slopes[start:end])
            inputs, start = values, end


@large_kernel
def backward_pass(
    parameters: Array,
    layers: Array,
    work: Array,
    inputs: Array,
    delta: Array,
    gradient: Array,  # out, unless it is empty
    input_gradient: Array,  # likewise, for the last inputs
) -> None:
    """The slopes are used up."""
    rows, hidden, slopes, scratch = len(inputs), work[0], work[1], work[2]
    start = 0
    for layer in range(len(layers) - 1):
        start += rows * layers[layer, 3]
    for layer in range(len(layers) - 1, -1, -1):
        weight, bias, fan_in, width = (
            layers[layer, 0],
            layers[layer, 1],
            layers[layer, 2],
            layers[layer, 3],
        )
        start -= rows * fan_in
        if len(gradient):
            below = matrix_at(hidden, start, rows, fan_in) if layer else inputs
            of_weight = matrix_at(gradient, weight, width, fan_in)
            linear_gradients(delta, below, of_weight, gradient[bias : bias + width])
        matrix = matrix_at(parameters, weight, width, fan_in)
        if layer:
            linear_input_gradient(delta, matrix, matrix_at(scratch, 0, rows, fan_in))
            scaled = slopes[start : start + rows * fan_in]
            for i in range(len(scaled)):
                scaled[i] *= scratch[i]
            delta = matrix_at(slopes, start, rows, fan_in)
        elif input_gradient.size:
            last = matrix[:, fan_in - input_gradient.shape[1] :]
            linear_input_gradient(delta, last.copy(), input_gradient)
