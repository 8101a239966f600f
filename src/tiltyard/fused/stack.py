"""A network with no images or goals, over flat parameter memory, for Python and for kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload_method

from tiltyard.fused.dense import Dense, make_dense
from tiltyard.fused.lstm import Recurrent, make_recurrent
from tiltyard.fused.normalized import Normalized, make_normalized
from tiltyard.specs import Array, Sequences

f32 = np.float32
# A network's parameters, with room for what `backward` needs of the last `forward`.
#
# forward(inputs, memory, lengths, outputs) replaces `memory` by that after each sequence.
# backward(inputs, lengths, delta, gradient, input_gradient) writes the network's part of
# `gradient`, which is laid out as the parameters are, and that of the last inputs. An empty one
# is left out.
Layers = Dense | Normalized | Recurrent
NO_GRADIENT, NO_COLUMNS, NO_LENGTHS = np.empty(0, f32), np.empty((0, 0), f32), np.empty(0, np.int64)


# These let kernels call the two methods, and compile only the kind of layers that they are given.
@overload_method(types.BaseNamedTuple, "forward", strict=False)  # type: ignore[untyped-decorator]
def _forward(self: Any, inputs: Array, memory: Array, lengths: Array, outputs: Array) -> Any:
    return self.instance_class.forward


@overload_method(types.BaseNamedTuple, "backward", strict=False)  # type: ignore[untyped-decorator]
def _backward(
    self: Any, inputs: Array, lengths: Array, delta: Array, gradient: Array, input_gradient: Array
) -> Any:
    return self.instance_class.backward


class Layout(NamedTuple):
    """Where a network lies in flat memory."""

    layers: Array  # [layers, 4] int64: weight offset, bias offset, inputs, outputs
    activation: int
    has_norm: bool  # a layer norm before each activation
    is_recurrent: bool  # the last layers are the LSTM's input map, its recurrent map and the head

    @property
    def weights(self) -> int:
        return int((self.layers[:, 2] * self.layers[:, 3]).sum())

    @property
    def outputs(self) -> int:
        return int(self.layers[-1, 3])

    @property
    def memory_size(self) -> int:
        return 2 * int(self.layers[-1, 2]) if self.is_recurrent else 0

    def over(self, parameters: Array, rows: int) -> Layers:
        """With room for so many rows."""
        make = make_normalized if self.has_norm else make_dense
        if not self.is_recurrent:
            return make(parameters, self.layers, self.activation, rows)
        below = make(parameters, self.layers[:-2], self.activation, rows)
        return make_recurrent(below, self.layers[-2:], rows)


def joined(parts: Sequence[Array]) -> Array:
    """A stack's input: a fresh array, so of the one kind that the kernels are compiled for."""
    return np.concatenate(parts, axis=1)


class Stack:
    """Runs one network from Python, for any number of rows."""

    def __init__(self, parameters: Array, layout: Layout) -> None:
        self.memory: Array | None = None  # after each sequence of the last `forward`
        self._parameters, self._layout = parameters, layout
        self._outputs, self._memory_size = layout.outputs, layout.memory_size
        self._rows, self._layers = 1, layout.over(parameters, 1)
        self._inputs, self._lengths = NO_COLUMNS, NO_LENGTHS

    def with_room(self, rows: int) -> Layers:
        if rows > self._rows:
            self._rows, self._layers = rows, self._layout.over(self._parameters, rows)
        return self._layers

    def forward(
        self, inputs: Array, memory: Array | None = None, lengths: Array | None = None
    ) -> Array:
        rows, state = len(inputs), NO_COLUMNS
        if self._memory_size:
            self._lengths = np.ones(rows, np.int64) if lengths is None else lengths
            shape = len(self._lengths), self._memory_size
            self.memory = state = np.zeros(shape, f32) if memory is None else memory.copy()
        self._inputs, outputs = inputs, np.empty((rows, self._outputs), f32)
        self.with_room(rows).forward(inputs, state, self._lengths, outputs)
        return outputs

    def backward(self, output_gradient: Array, gradient: Array) -> None:
        """Write this network's part of `gradient`, which is laid out as the parameters are."""
        self._layers.backward(self._inputs, self._lengths, output_gradient, gradient, NO_COLUMNS)

    def input_gradient(self, output_gradient: Array, first_input: int) -> Array:
        """The gradient of the inputs from `first_input` on, in place of the parameters'."""
        found = np.empty((len(self._inputs), self._inputs.shape[1] - first_input), f32)
        self._layers.backward(self._inputs, self._lengths, output_gradient, NO_GRADIENT, found)
        return found

    def evaluate(self, sequences: Sequences) -> tuple[Array, Array | None]:
        observations, memory, lengths = sequences
        return self.forward(joined(observations), memory, lengths), self.memory


class FusedActor:
    def __init__(self, layout: Layout, size: int) -> None:
        self._weights: Array = np.zeros(size, np.float32)
        self._stack = Stack(self._weights, layout)

    def load(self, weights: Array) -> None:
        self._weights[:] = weights

    def __call__(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return self._stack.evaluate(sequences)
