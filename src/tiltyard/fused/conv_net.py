"""Networks with cameras or a goal, with each layer's gradient written out.

Each keeps what its last `forward` needs for its `backward`, which writes its parameters' gradient.
"""

from collections.abc import Sequence
from itertools import accumulate, cycle

import numpy as np
import torch
from torch import Tensor, nn

from tiltyard.fused.stack import Layout, joined
from tiltyard.kernels.activations import LAYER_NORM_EPSILON, RELU, SWISH, TANH, activate
from tiltyard.kernels.convolution import LEAK, Convolving
from tiltyard.kernels.jit import kernel
from tiltyard.kernels.matmul import linear, linear_gradients, linear_input_gradient
from tiltyard.networks.body import hyper_goals
from tiltyard.networks.flat import (
    FEW_ROWS,
    Factors,
    FlatParameters,
    array_of,
    wide_input_gradient,
    wide_outputs,
)
from tiltyard.networks.hypernetwork import HyperLayer, KnownMatrices, group_equal_rows
from tiltyard.networks.layers import LayerNorm
from tiltyard.networks.memory import LSTM
from tiltyard.networks.model import span_of
from tiltyard.networks.network import Actor, Network
from tiltyard.networks.visual import ImageEncoder, has_kernels
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import Array, BehaviorSpec, ObservationKind, ObservationSpec, Sequences

_ACTIVATION_CODES: dict[type[nn.Module], int] = {nn.SiLU: SWISH, nn.ReLU: RELU, nn.Tanh: TANH}


def _gradient_of(parameter: torch.Tensor, flat: FlatParameters) -> Array:
    return flat.written_gradient[span_of(parameter)].view(parameter.shape).numpy()


class FusedLinear:
    def __init__(self, layer: nn.Linear, flat: FlatParameters) -> None:
        self._weight, self._bias = array_of(layer.weight), array_of(layer.bias)
        self._weight_gradient = _gradient_of(layer.weight, flat)
        self._bias_gradient = _gradient_of(layer.bias, flat)

    def forward(self, inputs: Array) -> Array:
        self.inputs = inputs
        outputs = np.empty((len(inputs), len(self._bias)), np.float32)
        linear(inputs, self._weight, self._bias, outputs)
        return outputs

    def backward(self, delta: Array) -> Array:
        below = np.empty_like(self.inputs)
        linear_gradients(delta, self.inputs, self._weight_gradient, self._bias_gradient)
        linear_input_gradient(delta, self._weight, below)
        return below


class WideLinear(FusedLinear):
    """With few rows, the weight is read once each way, and its gradient stays as two factors."""

    def __init__(self, layer: nn.Linear, flat: FlatParameters) -> None:
        super().__init__(layer, flat)
        self._parameter, self._factors = layer.weight, flat.factors

    def forward(self, inputs: Array) -> Array:
        if len(inputs) > FEW_ROWS:
            return super().forward(inputs)
        self.inputs = inputs
        return wide_outputs(inputs, self._weight, self._bias)

    def backward(self, delta: Array) -> Array:
        if len(delta) > FEW_ROWS:
            self._factors.pop(self._parameter, None)
            return super().backward(delta)
        self._factors[self._parameter] = Factors(*map(torch.from_numpy, (delta, self.inputs)))
        self.write_bias_gradient(delta)
        return wide_input_gradient(delta, self._weight)

    def write_bias_gradient(self, delta: Array) -> None:
        delta.sum(axis=0, out=self._bias_gradient)


class Activated:
    def __init__(self, code: int) -> None:
        self._code = code

    def forward(self, inputs: Array) -> Array:
        """In place."""
        self._slopes = np.empty_like(inputs)
        activate(self._code, inputs.reshape(-1), self._slopes.reshape(-1))
        return inputs

    def backward(self, delta: Array) -> Array:
        below: Array = delta * self._slopes
        return below


class Normalized:
    def forward(self, inputs: Array) -> Array:
        self._outputs, self._scales = _normalize(inputs)
        return np.array(self._outputs)  # a copy, since an activation works in place

    def backward(self, delta: Array) -> Array:
        return _normalize_backward(delta, self._outputs, self._scales)


@kernel
def _normalize(inputs: Array) -> tuple[Array, Array]:
    """Also returns what each row was multiplied by."""
    outputs, scales = np.empty_like(inputs), np.empty(len(inputs), np.float32)
    width = inputs.shape[1]
    for row in range(len(inputs)):
        mean = variance = 0.0
        for i in range(width):
            mean += inputs[row, i] / width
        for i in range(width):
            variance += (inputs[row, i] - mean) ** 2 / width
        scales[row] = scale = 1 / np.sqrt(variance + LAYER_NORM_EPSILON)
        for i in range(width):
            outputs[row, i] = (inputs[row, i] - mean) * scale
    return outputs, scales


@kernel
def _normalize_backward(delta: Array, outputs: Array, scales: Array) -> Array:
    below, width = np.empty_like(delta), delta.shape[1]
    for row in range(len(delta)):
        mean = along = 0.0
        for i in range(width):
            mean += delta[row, i] / width
            along += delta[row, i] * outputs[row, i] / width
        for i in range(width):
            below[row, i] = (delta[row, i] - mean - outputs[row, i] * along) * scales[row]
    return below


Layer = FusedLinear | Activated | Normalized


def _fused(stage: nn.Module, flat: FlatParameters) -> Layer:
    if isinstance(stage, nn.Linear):
        return FusedLinear(stage, flat)
    if type(stage) in _ACTIVATION_CODES:
        return Activated(_ACTIVATION_CODES[type(stage)])
    if isinstance(stage, LayerNorm):
        return Normalized()
    raise _unknown(stage)


class Chain:
    def __init__(self, *layers: Layer) -> None:
        self._layers = layers

    def forward(self, values: Array) -> Array:
        for layer in self._layers:
            values = layer.forward(values)
        return values

    def backward(self, delta: Array) -> Array:
        for layer in reversed(self._layers):
            delta = layer.backward(delta)
        return delta


class ConvEncoder:
    """An `ImageEncoder` whose convolutions have kernels."""

    def __init__(self, encoder: ImageEncoder, flat: FlatParameters, threads: int) -> None:
        self._kernels, self._threads = encoder.kernels, threads
        self._parameters = [array_of(each) for each in encoder.stages.parameters()]
        self._gradients = [_gradient_of(each, flat) for each in encoder.stages.parameters()]
        self._dense = FusedLinear(encoder.dense, flat)

    def forward(self, images: Array) -> Array:
        self._convolving = Convolving(self._kernels, self._parameters, images, self._threads)
        maps = self._convolving.forward()
        self._shape = maps.shape
        encoded = self._dense.forward(maps.reshape(len(maps), -1))
        self._slopes = np.where(encoded > 0, np.float32(1), np.float32(LEAK))
        encoded *= self._slopes
        return encoded

    def backward(self, delta: Array) -> None:
        below = self._dense.backward(delta * self._slopes).reshape(self._shape)
        for place, gradient in zip(self._gradients, self._convolving.backward(below), strict=True):
            place[...] = gradient


class Hyper:
    """A `HyperLayer`, which generates one matrix for each distinct goal."""

    def __init__(self, layer: HyperLayer, flat: FlatParameters) -> None:
        self.code = Chain(
            *(FusedLinear(layer.first, flat), Activated(SWISH)),
            *(FusedLinear(layer.second, flat), Activated(SWISH)),
            Normalized(),
        )
        self.wide = WideLinear(layer.last, flat)
        self._bias, self._bias_gradient = array_of(layer.bias), _gradient_of(layer.bias, flat)

    def generate(self, goals: Array, known: KnownMatrices[Array] | None = None) -> None:
        """For the next `forward`. With `known`, no `backward` may follow."""
        example, self._group = group_equal_rows(goals)
        if known is None:
            matrices = self._generated(goals[example])
        else:
            matrices = np.array(known.of(goals[example], self._generated))
        self._matrices = matrices.reshape(len(example), -1, len(self._bias))

    def _generated(self, goals: Array) -> Array:
        return self.wide.forward(self.code.forward(goals))

    def forward(self, inputs: Array) -> Array:
        self._inputs = inputs
        return _apply_own(inputs, self._matrices, self._group, self._bias)

    def backward(self, delta: Array) -> Array:
        """As far as `matrix_gradient`, from which the generator goes on."""
        delta.sum(axis=0, out=self._bias_gradient)
        below, by_matrix = _own_gradients(self._inputs, self._matrices, self._group, delta)
        self.matrix_gradient = by_matrix.reshape(len(by_matrix), -1)
        return below


@kernel
def _apply_own(inputs: Array, matrices: Array, group: Array, bias: Array) -> Array:
    """Each row times the matrix of its group, plus the bias."""
    outputs = np.zeros((len(inputs), len(bias)), np.float32)
    for row in range(len(inputs)):
        matrix = matrices[group[row]]
        for line in range(len(matrix)):
            factor = inputs[row, line]
            for i in range(len(bias)):
                outputs[row, i] += factor * matrix[line, i]
        for i in range(len(bias)):
            outputs[row, i] += bias[i]
    return outputs


@kernel
def _own_gradients(
    inputs: Array, matrices: Array, group: Array, delta: Array
) -> tuple[Array, Array]:
    """Of the inputs and of the matrices."""
    below, by_matrix = np.empty_like(inputs), np.zeros_like(matrices)
    for row in range(len(inputs)):
        matrix, gradient = matrices[group[row]], by_matrix[group[row]]
        for line in range(len(matrix)):
            factor, total = inputs[row, line], np.float32(0)
            for i in range(delta.shape[1]):
                total += delta[row, i] * matrix[line, i]
                gradient[line, i] += factor * delta[row, i]
            below[row, line] = total
    return below, by_matrix


def _unknown(stage: nn.Module) -> TypeError:
    return TypeError(f"the fused back end has no {type(stage).__name__} in this place")


def layout_of(network: Network) -> Layout:
    """Of a dense network: linear layers, each followed by the same stages, and perhaps an LSTM."""
    stages, maps = list(network.body.stages), list[tuple[Tensor, Tensor]]()
    lstm = stages.pop() if isinstance(stages[-1], LSTM) else None
    has_norm = isinstance(stages[1], LayerNorm)
    activation = type(stages[1 + has_norm])
    if activation not in _ACTIVATION_CODES:
        raise _unknown(stages[1 + has_norm])
    for stage, kind in zip(stages, cycle([nn.Linear, *[LayerNorm] * has_norm, activation])):
        if not isinstance(stage, kind):
            raise _unknown(stage)
        if isinstance(stage, nn.Linear):
            maps.append((stage.weight, stage.bias))
    if isinstance(lstm, LSTM):
        maps += [(lstm.weight_ih, lstm.bias_ih), (lstm.weight_hh, lstm.bias_hh)]
    maps.append((network.head.weight, network.head.bias))
    return Layout(places_of(maps), _ACTIVATION_CODES[activation], has_norm, lstm is not None)


def places_of(maps: Sequence[tuple[Tensor, Tensor]]) -> Array:
    """From each linear map's weight and bias, to the table that `Layout.layers` is."""
    places = [(span_of(w).start, span_of(b).start, *reversed(w.shape)) for w, b in maps]
    return np.array(places, np.int64)


def suits_conv_net(observations: Sequence[ObservationSpec], settings: NetworkSettings) -> bool:
    kinds = {ObservationKind.VECTOR}
    goals = {observations[index].kind for index in hyper_goals(observations, settings)}
    if goals - kinds or settings.memory or settings.encoder:
        return False
    if has_kernels(settings.vis_encode_type):
        kinds.add(ObservationKind.IMAGE)
    return all(sensor.kind in kinds for sensor in observations)


class ConvNet:
    def __init__(self, network: Network, flat: FlatParameters, threads: int) -> None:
        body = network.body
        self._encoders = {
            int(index): ConvEncoder(encoder, flat, threads)
            for index, encoder in body.images.items()
            if isinstance(encoder, ImageEncoder)
        }
        self._goal_sensors = body.goal_sensors
        self.hyper: Hyper | None = None
        before, after = list[Layer](), list[Layer]()  # the hypernetwork's layer
        for stage in [*body.stages, network.head]:
            if isinstance(stage, HyperLayer) and not self.hyper:
                self.hyper = Hyper(stage, flat)
            else:
                (after if self.hyper else before).append(_fused(stage, flat))
        self._hidden, self._head = Chain(*before), Chain(*after)

    def evaluate(
        self, sequences: Sequences, known: KnownMatrices[Array] | None = None
    ) -> tuple[Array, Array | None]:
        """`known` is for acting."""
        self.encode(sequences.observations)
        if self.hyper:
            self.hyper.generate(self.goals(sequences.observations), known)
        return self.outputs(), None

    def goals(self, observations: Sequence[Array]) -> Array:
        return joined([observations[index] for index in self._goal_sensors])

    def encode(self, observations: Sequence[Array]) -> None:
        """All that comes before the hypernetwork's layer."""
        parts = list(observations)
        for index, encoder in self._encoders.items():
            parts[index] = encoder.forward(parts[index])
        self._edges = [0, *accumulate(part.shape[1] for part in parts)]
        self._encoded = self._hidden.forward(joined(parts))

    def outputs(self) -> Array:
        """The rest, once the rows are encoded and their matrices generated."""
        return self._head.forward(
            self.hyper.forward(self._encoded) if self.hyper else self._encoded
        )

    def backward(self, output_gradient: Array) -> None:
        self.backward_encoders(self.backward_head(output_gradient))
        if hyper := self.hyper:
            hyper.code.backward(hyper.wide.backward(hyper.matrix_gradient))

    def backward_head(self, output_gradient: Array) -> Array:
        """Back through `outputs`."""
        delta = self._head.backward(output_gradient)
        return self.hyper.backward(delta) if self.hyper else delta

    def backward_encoders(self, delta: Array) -> None:
        """Back through `encode`."""
        delta = self._hidden.backward(delta)
        for index, encoder in self._encoders.items():
            encoder.backward(delta[:, self._edges[index] : self._edges[index + 1]])


class ConvNetActor:
    """A collector's own copy of such an actor."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, squashed: bool) -> None:
        actor = Actor(spec, settings, torch.Generator(), squashed)
        flat = FlatParameters([actor])
        self._weights = flat.values.numpy()
        self._stack = ConvNet(actor, flat, threads=1)
        self._known = KnownMatrices[Array]()

    def load(self, weights: Array) -> None:
        self._weights[:] = weights
        self._known = KnownMatrices()

    def __call__(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return self._stack.evaluate(sequences, self._known)
