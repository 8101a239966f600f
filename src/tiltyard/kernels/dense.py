"""A stack of dense layers over flat parameter memory: BLAS, and one pass between products."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tiltyard.maths.jit import kernel
from tiltyard.settings.network import Activation
from tiltyard.specs import Array

_SWISH, _RELU, _TANH = range(3)
ACTIVATION_CODES = {Activation.SWISH: _SWISH, Activation.RELU: _RELU, Activation.TANH: _TANH}
THIN_ROWS = 16
f32 = np.float32


class Layout(NamedTuple):
    """Where a network lies in flat memory."""

    layers: Array  # [layers, 4] int64: weight offset, bias offset, inputs, outputs
    activation: Activation
    is_recurrent: bool

    @property
    def weights(self) -> int:
        return int((self.layers[:, 2] * self.layers[:, 3]).sum())


def joined(parts: Sequence[Array]) -> Array:
    """A stack's input: a fresh array, so of the one kind that the kernels are compiled for."""
    return np.concatenate(parts, axis=1)


class DenseStack:
    """Runs one network, and keeps what the last `forward` needs for its `backward`.

    Every layer but the last has the activation.
    """

    memory: Array | None = None

    def __init__(self, parameters: Array, layout: Layout) -> None:
        self._parameters = parameters
        self._layers = layout.layers
        self._activation = ACTIVATION_CODES[layout.activation]
        self._hidden_width = int(layout.layers[:-1, 3].sum())
        self._outputs = int(layout.layers[-1, 3])
        self._hidden = self._slopes = self._scratch = np.empty(0, f32)
        self._inputs = np.empty((0, 0), f32)

    def forward(
        self, inputs: Array, memory: Array | None = None, lengths: Array | None = None
    ) -> Array:
        rows = len(inputs)
        if len(self._hidden) < rows * self._hidden_width:
            self._hidden, self._slopes = np.empty((2, rows * self._hidden_width), f32)
            self._scratch = np.empty(rows * int(self._layers[:-1, 3].max()), f32)
        self._inputs = inputs
        outputs = np.empty((rows, self._outputs), f32)
        forward_pass(
            self._parameters,
            self._layers,
            self._activation,
            inputs,
            self._hidden,
            self._slopes,
            outputs,
        )
        return outputs

    def backward(self, output_gradient: Array, gradient: Array) -> None:
        """Write this network's part of `gradient`, which is laid out as the parameters are."""
        self._propagate(output_gradient, gradient)

    def input_gradient(self, output_gradient: Array, first_input: int) -> Array:
        """The gradient of the inputs from `first_input` on, in place of the parameters'."""
        first_layer = self._propagate(output_gradient, np.empty(0, f32))
        offset, _, inputs, outputs = self._layers[0].tolist()
        weight = self._parameters[offset : offset + inputs * outputs].reshape(outputs, inputs)
        gradient: Array = first_layer @ weight[:, first_input:]
        return gradient

    def _propagate(self, output_gradient: Array, gradient: Array) -> Array:
        return backward_pass(
            self._parameters,
            self._layers,
            self._inputs,
            self._hidden,
            self._slopes,
            self._scratch,
            output_gradient,
            gradient,
        )


@kernel
def _matrix(flat: Array, offset: int, rows: int, columns: int) -> Array:
    return flat[offset : offset + rows * columns].reshape((rows, columns))


@kernel
def sigmoid(x: np.float32) -> np.float32:
    """The C library's exp would keep the calling loop from being vectorised."""
    # exp(-x) = 2**whole * exp(rest). The clamp keeps denormal numbers out of later products.
    power = min(max(-x, f32(-30)), f32(30))
    whole = np.floor(power * f32(1.442695041) + f32(0.5))
    rest = power - whole * f32(0.6931471806)
    series = f32(1 / 120) + rest * f32(1 / 720)
    series = f32(1 / 6) + rest * (f32(1 / 24) + rest * series)
    series = f32(1) + rest * (f32(1) + rest * (f32(0.5) + rest * series))
    scale = np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)).view(f32)
    return f32(f32(1) / (f32(1) + series * scale))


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
def activate(activation: int, values: Array, slopes: Array) -> None:
    if activation == _SWISH:
        for i in range(len(values)):
            gate = sigmoid(values[i])
            value = values[i] * gate
            values[i] = value
            slopes[i] = gate + value * (f32(1) - gate)
    elif activation == _RELU:
        for i in range(len(values)):
            slope = f32(1) if values[i] > 0 else f32(0)
            values[i] *= slope
            slopes[i] = slope
    else:
        for i in range(len(values)):
            value = f32(2) * sigmoid(f32(2) * values[i]) - f32(1)
            values[i] = value
            slopes[i] = f32(1) - value * value


@kernel
def forward_pass(
    parameters: Array,
    layers: Array,
    activation: int,
    inputs: Array,
    hidden: Array,
    slopes: Array,
    outputs: Array,
) -> None:
    rows, last, start = len(inputs), len(layers) - 1, np.int64(0)
    for layer in range(len(layers)):
        weight, bias, fan_in, width = (
            layers[layer, 0],
            layers[layer, 1],
            layers[layer, 2],
            layers[layer, 3],
        )
        values = outputs if layer == last else _matrix(hidden, int(start), rows, width)
        if rows <= THIN_ROWS:
            thin_product(inputs, _matrix(parameters, weight, width, fan_in), values)
        else:
            np.dot(inputs, _matrix(parameters, weight, width, fan_in).T, values)
        _add_bias(values, parameters[bias : bias + width])
        if layer < last:
            end = start + rows * width
            activate(activation, hidden[start:end], slopes[start:end])
            inputs, start = values, end


@kernel
def _sum_rows(values: Array, total: Array) -> None:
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
    inputs: Array,
    hidden: Array,
    slopes: Array,
    scratch: Array,
    delta: Array,
    gradient: Array,
) -> Array:
    """Return the gradient before the first activation. The slopes are used up."""
    rows = len(inputs)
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
            below = _matrix(hidden, start, rows, fan_in) if layer else inputs
            np.dot(delta.T, below, _matrix(gradient, weight, width, fan_in))
            _sum_rows(delta, gradient[bias : bias + width])
        if layer:
            product = _matrix(scratch, 0, rows, fan_in)
            np.dot(delta, _matrix(parameters, weight, width, fan_in), product)
            scaled = slopes[start : start + rows * fan_in]
            for i in range(len(scaled)):
                scaled[i] *= scratch[i]
            delta = _matrix(slopes, start, rows, fan_in)
    return delta
