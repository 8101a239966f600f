"""An LSTM and a head over flat parameter memory, above other layers."""

from typing import NamedTuple

import numpy as np

from tiltyard.fused.dense import Dense, backward_pass, forward_pass, matrix_at
from tiltyard.fused.normalized import Normalized
from tiltyard.kernels.activations import sigmoid
from tiltyard.kernels.jit import kernel, large_kernel
from tiltyard.kernels.matmul import linear_gradients
from tiltyard.specs import Array

f32 = np.float32
# What the backward pass needs of each row.
_HIDDEN_BEFORE, _CELL_BEFORE, _CELL_TANH, _HIDDEN = range(4)


class Recurrent(NamedTuple):
    """`stack.Layers` with a memory."""

    below: Dense | Normalized  # ends in the LSTM's input map
    parameters: Array
    layers: Array  # its recurrent map, and the head
    gates: Array  # [rows, 4 * units]
    trace: Array  # [4, rows, units]

    def forward(self, inputs: Array, memory: Array, lengths: Array, outputs: Array) -> None:
        gates = self.gates[: len(inputs)]
        self.below.forward(inputs, memory, lengths, gates)
        _forward(self.parameters, self.layers, gates, self.trace, memory, lengths, outputs)

    def backward(
        self, inputs: Array, lengths: Array, delta: Array, gradient: Array, input_gradient: Array
    ) -> None:
        gates = self.gates[: len(inputs)]
        _backward(self.parameters, self.layers, gates, self.trace, lengths, delta, gradient)
        self.below.backward(inputs, lengths, gates, gradient, input_gradient)


def make_recurrent(below: Dense | Normalized, layers: Array, rows: int) -> Recurrent:
    units = int(layers[0, 2])
    gates, trace = np.empty((rows, 4 * units), f32), np.empty((4, rows, units), f32)
    return Recurrent(below, below.parameters, layers, gates, trace)


@large_kernel
def _forward(
    parameters: Array,
    layers: Array,
    gates: Array,
    trace: Array,
    memory: Array,
    lengths: Array,
    outputs: Array,
) -> None:
    units, bias = layers[0, 2], parameters[layers[0, 1] :]
    _unroll(
        matrix_at(parameters, layers[0, 0], 4 * units, units), bias, lengths, gates, memory, trace
    )
    hidden, no_work = trace[_HIDDEN][: len(gates)], np.empty((3, 0), f32)
    forward_pass(parameters, layers[1:], 0, no_work, hidden, outputs)


@large_kernel
def _backward(
    parameters: Array,
    layers: Array,
    gates: Array,  # replaced by their gradient
    trace: Array,
    lengths: Array,
    delta: Array,
    gradient: Array,
) -> None:
    rows, weight, bias, units = len(gates), layers[0, 0], layers[0, 1], layers[0, 2]
    hidden, above = trace[_HIDDEN][:rows], np.empty((rows, units), f32)
    backward_pass(parameters, layers[1:], np.empty((3, 0), f32), hidden, delta, gradient, above)
    _unroll_back(matrix_at(parameters, weight, 4 * units, units), lengths, gates, trace, above)
    if len(gradient):
        of_weight, of_bias = matrix_at(gradient, weight, 4 * units, units), gradient[bias:]
        linear_gradients(gates, trace[_HIDDEN_BEFORE][:rows], of_weight, of_bias[: 4 * units])


@kernel
def _unroll(
    weight: Array, bias: Array, lengths: Array, gates: Array, memory: Array, trace: Array
) -> None:
    """Gates come in torch's order (input, forget, cell, output), and leave activated."""
    units, row = weight.shape[1], 0
    for sequence in range(len(lengths)):
        hidden, cell = memory[sequence, :units], memory[sequence, units:]
        for _ in range(lengths[sequence]):
            gate = gates[row]
            for j in range(0, 4 * units, 4):
                a = b = c = d = f32(0)
                for i in range(units):
                    a += weight[j, i] * hidden[i]
                    b += weight[j + 1, i] * hidden[i]
                    c += weight[j + 2, i] * hidden[i]
                    d += weight[j + 3, i] * hidden[i]
                gate[j] += a + bias[j]
                gate[j + 1] += b + bias[j + 1]
                gate[j + 2] += c + bias[j + 2]
                gate[j + 3] += d + bias[j + 3]
            # tanh(x) = 2 sigmoid(2x) - 1, so one vectorised loop serves all four gates.
            write, keep = gate[:units], gate[units : 2 * units]
            news, show = gate[2 * units : 3 * units], gate[3 * units :]
            for i in range(units):
                news[i] *= f32(2)
            for j in range(len(gate)):
                gate[j] = sigmoid(gate[j])
            squashed = trace[_CELL_TANH, row]
            for i in range(units):
                trace[_HIDDEN_BEFORE, row, i], trace[_CELL_BEFORE, row, i] = hidden[i], cell[i]
                news[i] = f32(2) * news[i] - f32(1)
                cell[i] = keep[i] * cell[i] + write[i] * news[i]
            for i in range(units):
                squashed[i] = f32(2) * sigmoid(f32(2) * cell[i]) - f32(1)
            for i in range(units):
                trace[_HIDDEN, row, i] = hidden[i] = show[i] * squashed[i]
            row += 1


@kernel
def _unroll_back(
    weight: Array, lengths: Array, gates: Array, trace: Array, hidden_gradient: Array
) -> None:
    """Replace each gate by the gradient before its activation."""
    units, row = weight.shape[1], len(gates)
    cell_gradient = np.empty(units, f32)
    for sequence in range(len(lengths) - 1, -1, -1):
        for i in range(units):
            cell_gradient[i] = 0
        for remaining in range(lengths[sequence] - 1, -1, -1):
            row -= 1
            gate = gates[row]
            for i in range(units):
                write, keep = gate[i], gate[units + i]
                news, show = gate[2 * units + i], gate[3 * units + i]
                squashed, above = trace[_CELL_TANH, row, i], hidden_gradient[row, i]
                cell = cell_gradient[i] + above * show * (f32(1) - squashed * squashed)
                gate[i] = cell * news * write * (f32(1) - write)
                gate[units + i] = cell * trace[_CELL_BEFORE, row, i] * keep * (f32(1) - keep)
                gate[2 * units + i] = cell * write * (f32(1) - news * news)
                gate[3 * units + i] = above * squashed * show * (f32(1) - show)
                cell_gradient[i] = cell * keep
            if remaining:
                earlier = hidden_gradient[row - 1]
                for j in range(0, 4 * units, 4):
                    a, b, c, d = gate[j], gate[j + 1], gate[j + 2], gate[j + 3]
                    for i in range(units):
                        earlier[i] += (a * weight[j, i] + b * weight[j + 1, i]) + (
                            c * weight[j + 2, i] + d * weight[j + 3, i]
                        )
