"""Dense layers, an LSTM and a head over flat parameter memory, on sequences with no padding."""

import numpy as np

from tiltyard.kernels.dense import DenseStack, Layout, sigmoid
from tiltyard.maths.jit import kernel
from tiltyard.specs import Array

f32 = np.float32


class RecurrentStack:
    """A `DenseStack` whose layout ends in the LSTM's input map, its recurrent map and the head."""

    def __init__(self, parameters: Array, layout: Layout) -> None:
        self.memory: Array | None = None  # after each sequence of the last `forward`
        self._below = DenseStack(parameters, layout._replace(layers=layout.layers[:-2]))
        self._recurrent, self._head = layout.layers[-2:].tolist()
        self._parameters = parameters

    def forward(
        self, inputs: Array, memory: Array | None = None, lengths: Array | None = None
    ) -> Array:
        weight, bias = _views(self._parameters, self._recurrent)
        rows, units = len(inputs), weight.shape[1]
        self._lengths = np.ones(rows, np.int64) if lengths is None else lengths
        if memory is None:
            self.memory = np.zeros((len(self._lengths), 2 * units), f32)
        else:
            self.memory = memory.copy()
        self._gates = self._below.forward(inputs)
        self._gates += bias
        self._trace = np.empty((4, rows, units), f32)
        _unroll(weight, self._lengths, self._gates, self.memory, self._trace)
        weight, bias = _views(self._parameters, self._head)
        outputs: Array = self._trace[_HIDDEN] @ weight.T
        outputs += bias
        return outputs

    def backward(self, output_gradient: Array, gradient: Array) -> None:
        gate_gradient = self._through_time(output_gradient)
        for layer, delta, inputs in (
            (self._head, output_gradient, self._trace[_HIDDEN]),
            (self._recurrent, gate_gradient, self._trace[_HIDDEN_BEFORE]),
        ):
            weight, bias = _views(gradient, layer)
            np.dot(delta.T, inputs, weight)
            delta.sum(axis=0, out=bias)
        self._below.backward(gate_gradient, gradient)

    def input_gradient(self, output_gradient: Array, first_input: int) -> Array:
        return self._below.input_gradient(self._through_time(output_gradient), first_input)

    def _through_time(self, output_gradient: Array) -> Array:
        hidden_gradient = output_gradient @ _views(self._parameters, self._head)[0]
        weight, _ = _views(self._parameters, self._recurrent)
        _unroll_back(weight, self._lengths, self._gates, self._trace, hidden_gradient)
        return self._gates


Stack = DenseStack | RecurrentStack


def make_stack(parameters: Array, layout: Layout) -> Stack:
    return (RecurrentStack if layout.is_recurrent else DenseStack)(parameters, layout)


def _views(flat: Array, layer: list[int]) -> tuple[Array, Array]:
    weight, bias, inputs, outputs = layer
    matrix = flat[weight : weight + outputs * inputs].reshape(outputs, inputs)
    return matrix, flat[bias : bias + outputs]


# What the backward pass needs of each row.
_HIDDEN_BEFORE, _CELL_BEFORE, _CELL_TANH, _HIDDEN = range(4)


@kernel
def _unroll(weight: Array, lengths: Array, gates: Array, memory: Array, trace: Array) -> None:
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
                gate[j] += a
                gate[j + 1] += b
                gate[j + 2] += c
                gate[j + 3] += d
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
