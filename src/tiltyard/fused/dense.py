"""Dense layers over flat parameter memory: BLAS, and one pass between products."""

from typing import NamedTuple

import numpy as np

from tiltyard.kernels.activations import activate
from tiltyard.kernels.jit import kernel
from tiltyard.specs import Array

THIN_ROWS = 16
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


@kernel
def thin_product(inputs: Array, weight: Array, values: Array) -> None:
    """inputs @ weight.T. BLAS would spend longer repacking the weights than using them."""
    rows, width = len(inputs), len(weight)
    # Blocks of 2 rows by 4 outputs stay in registers. At an edge, the last one is repeated.
    for j0 in range(0, width, 4):
        j1, j2, j3 = min(j0 + 1, width - 1), min(j0 + 2, width - 1), min(j0 + 3, width - 1)
        w0, w1, w2, w3 = weight[j0], weight[j1], weight[j2], weight[j3]
        for r0 in range(0, rows, 2):
            r1 = min(r0 + 1, rows - 1)
            x, y = inputs[r0], inputs[r1]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = f32(0)
            for i in range(len(x)):
                a0, b0 = a0 + w0[i] * x[i], b0 + w0[i] * y[i]
                a1, b1 = a1 + w1[i] * x[i], b1 + w1[i] * y[i]
                a2, b2 = a2 + w2[i] * x[i], b2 + w2[i] * y[i]
                a3, b3 = a3 + w3[i] * x[i], b3 + w3[i] * y[i]
            values[r0, j0], values[r0, j1], values[r0, j2], values[r0, j3] = a0, a1, a2, a3
            values[r1, j0], values[r1, j1], values[r1, j2], values[r1, j3] = b0, b1, b2, b3


@kernel
def _add_bias(values: Array, bias: Array) -> None:
    for row in range(values.shape[0]):
        line = values[row]
        for column in range(len(line)):
            line[column] += bias[column]


@kernel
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
        if rows <= THIN_ROWS:
            thin_product(inputs, matrix_at(parameters, weight, width, fan_in), values)
        else:
            np.dot(inputs, matrix_at(parameters, weight, width, fan_in).T, values)
        _add_bias(values, parameters[bias : bias + width])
        if layer < last:
            end = start + rows * width
            activate(activation, hidden[start:end], slopes[start:end])
            inputs, start = values, end


@kernel
def sum_rows(values: Array, total: Array) -> None:
    for column in range(len(total)):
        total[column] = 0
    for row in range(values.shape[0]):
        line = values[row]
        for column in range(len(line)):
            total[column] += line[column]


@kernel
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
            np.dot(delta.T, below, matrix_at(gradient, weight, width, fan_in))
            sum_rows(delta, gradient[bias : bias + width])
        if layer:
            product = matrix_at(scratch, 0, rows, fan_in)
            np.dot(delta, matrix_at(parameters, weight, width, fan_in), product)
            scaled = slopes[start : start + rows * fan_in]
            for i in range(len(scaled)):
                scaled[i] *= scratch[i]
            delta = matrix_at(slopes, start, rows, fan_in)
        elif input_gradient.size:
            last = matrix_at(parameters, weight, width, fan_in)[
                :, fan_in - input_gradient.shape[1] :
            ]
            np.dot(delta, last.copy(), input_gradient)
