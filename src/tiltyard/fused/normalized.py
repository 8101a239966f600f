"""Dense layers with a layer norm before each activation, over flat parameter memory.

Values are held in panels of 16 rows, as [panels, features, 16], so a vector runs along the rows.
Then the weights are read where they lie, with no repacking, a norm never sums within a vector, and
a panel stays in the first cache from layer to layer.
"""

import math
from typing import NamedTuple

import numpy as np

from tiltyard.kernels.activations import LAYER_NORM_EPSILON, activate
from tiltyard.kernels.jit import kernel, large_kernel
from tiltyard.kernels.vectors import (
    WIDTH,
    add,
    add_product,
    full,
    load,
    multiples,
    multiply,
    store,
    subtract,
    transpose_block,
    zeros,
)
from tiltyard.specs import Array

_LINE = 64  # bytes of a cache line, which a vector must not straddle
f32 = np.float32


class Normalized(NamedTuple):
    """`stack.Layers` in which every layer but the last has a norm and the activation."""

    parameters: Array
    layers: Array
    activation: int
    kept: Array
    scales: Array
    scratch: Array

    def forward(self, inputs: Array, memory: Array, lengths: Array, outputs: Array) -> None:
        parameters, layers, activation, kept, scales, scratch = self
        _forward(parameters, layers, activation, inputs, kept, scales, scratch, outputs)

    def backward(
        self, inputs: Array, lengths: Array, delta: Array, gradient: Array, input_gradient: Array
    ) -> None:
        parameters, layers, activation, kept, scales, scratch = self
        _backward(
            parameters, layers, activation, delta, kept, scales, scratch, gradient, input_gradient
        )


def make_normalized(parameters: Array, layers: Array, activation: int, rows: int) -> Normalized:
    rows, widest = (-(-size // WIDTH) * WIDTH for size in (rows, int(layers[:, 2:].max())))
    kept, scales = _aligned(len(layers), rows * widest), _aligned(len(layers), rows)
    return Normalized(parameters, layers, activation, kept, scales, _aligned(5, rows * widest))


def _aligned(rows: int, columns: int) -> Array:
    memory = np.zeros(rows * columns + WIDTH, f32)
    start = -memory.ctypes.data % _LINE // memory.itemsize
    return memory[start : start + rows * columns].reshape(rows, columns)


@kernel
def _fill(values: Array, vectors: int) -> None:
    for i in range(vectors):
        store(values, i * WIDTH, zeros())


@kernel
def _copy(source: Array, target: Array, vectors: int) -> None:
    for i in range(vectors):
        store(target, i * WIDTH, load(source, i * WIDTH))


@kernel
def _to_panel(rows: Array, panel: int, target: Array) -> None:
    """Rows beyond the last are zeros, and so add nothing to a gradient."""
    some, width = rows[panel * WIDTH : (panel + 1) * WIDTH], rows.shape[1]
    if len(some) < WIDTH:
        _fill(target, width)
    transpose_block(some.ravel(), width, len(some), width, target, WIDTH)


@kernel
def _from_panel(source: Array, panel: int, rows: Array) -> None:
    some, width = rows[panel * WIDTH : (panel + 1) * WIDTH], rows.shape[1]
    transpose_block(source, WIDTH, width, len(some), some.ravel(), width)


@kernel
def _normalize(values: Array, width: int, scales: Array) -> None:
    total = squares = zeros()
    for i in range(width):
        total = add(total, load(values, i * WIDTH))
    mean = multiply(total, full(f32(1 / width)))
    for i in range(width):
        centred = subtract(load(values, i * WIDTH), mean)
        squares = add(squares, multiply(centred, centred))
    store(scales, 0, squares)
    for row in range(WIDTH):
        scales[row] = f32(1) / math.sqrt(scales[row] / f32(width) + f32(LAYER_NORM_EPSILON))
    scale = load(scales, 0)
    for i in range(width):
        store(values, i * WIDTH, multiply(subtract(load(values, i * WIDTH), mean), scale))


@kernel
def _through_norm(delta: Array, slopes: Array, normal: Array, width: int, scales: Array) -> None:
    """From the gradient after the activation to that before the norm."""
    mean = along = zeros()
    for i in range(0, width * WIDTH, WIDTH):
        inner = multiply(load(delta, i), load(slopes, i))
        store(delta, i, inner)
        mean, along = add(mean, inner), add(along, multiply(inner, load(normal, i)))
    share, scale = full(f32(1 / width)), load(scales, 0)
    mean, along = multiply(mean, share), multiply(along, share)
    for i in range(0, width * WIDTH, WIDTH):
        rest = subtract(subtract(load(delta, i), mean), multiply(load(normal, i), along))
        store(delta, i, multiply(rest, scale))


@large_kernel
def _forward(
    parameters: Array,
    layers: Array,
    activation: int,
    inputs: Array,
    kept: Array,  # out: each layer's input, before its activation
    scales: Array,  # out: each norm's factor for each row
    scratch: Array,
    outputs: Array,
) -> None:
    active, slopes, last = scratch[0], scratch[1], len(layers) - 1
    widest = layers[:, 2:].max()
    ones, vectors = multiples(widest, 1), multiples(widest, WIDTH)
    lines = [multiples(layers[layer, 3], layers[layer, 2]) for layer in range(len(layers))]
    for panel in range(-(-len(inputs) // WIDTH)):
        below = kept[0, panel * WIDTH * inputs.shape[1] :]
        _to_panel(inputs, panel, below)
        for layer in range(len(layers)):
            weight, bias, fan_in, width = _shape(layers, layer)
            values = scratch[2] if layer == last else kept[layer + 1, panel * WIDTH * width :]
            for i in range(width):
                store(values, i * WIDTH, full(parameters[bias + i]))
            weights = parameters[weight:]
            add_product(weights, lines[layer], ones[:fan_in], below, values, vectors, ones[:1])
            if layer == last:
                _from_panel(values, panel, outputs)
            else:
                _normalize(values, width, scales[layer + 1, panel * WIDTH :])
                _copy(values, active, width)
                activate(activation, active[: width * WIDTH], slopes)
                below = active


@kernel
def _shape(layers: Array, layer: int) -> tuple[int, int, int, int]:
    return layers[layer, 0], layers[layer, 1], layers[layer, 2], layers[layer, 3]


@large_kernel
def _backward(
    parameters: Array,
    layers: Array,
    activation: int,
    output_gradient: Array,
    kept: Array,
    scales: Array,
    scratch: Array,
    gradient: Array,  # out, unless it is empty
    input_gradient: Array,  # likewise, for the last inputs
) -> None:
    delta, below, by_row, spare = scratch[0], scratch[1], scratch[2], scratch[3]
    panels, widest = -(-len(output_gradient) // WIDTH), layers[:, 2:].max()
    active, slopes = scratch[4], spare
    ones, vectors = multiples(widest, 1), multiples(widest, WIDTH)
    for panel in range(panels):
        _to_panel(output_gradient, panel, delta[panel * WIDTH * output_gradient.shape[1] :])
    for layer in range(len(layers) - 1, -1, -1):
        weight, bias, fan_in, width = _shape(layers, layer)
        wanted = fan_in if layer else input_gradient.shape[1]
        weights, lines = parameters[weight + fan_in - wanted :], multiples(width, fan_in)
        for panel in range(panels):
            inputs, found = kept[layer, panel * WIDTH * fan_in :], below[panel * WIDTH * wanted :]
            _fill(found, wanted)
            above = delta[panel * WIDTH * width :]
            add_product(weights, ones[:wanted], lines, above, found, vectors, ones[:1])
            if layer:
                _copy(inputs, active, fan_in)
                activate(activation, active[: fan_in * WIDTH], slopes)
                _through_norm(found, slopes, inputs, fan_in, scales[layer, panel * WIDTH :])
            elif wanted:
                _from_panel(found, panel, input_gradient)
            for first in range(0, fan_in if len(gradient) else 0, WIDTH):
                source = (active if layer else inputs)[first * WIDTH :]
                block = by_row[(first * panels + panel * WIDTH) * WIDTH :]
                transpose_block(source, WIDTH, min(fan_in - first, WIDTH), WIDTH, block, WIDTH)
        if len(gradient):
            _weight_gradient(delta, by_row, panels, fan_in, width, spare, gradient[weight:])
            _bias_gradient(delta, panels, spare, gradient[bias : bias + width])
        delta, below = below, delta


@kernel
def _weight_gradient(
    delta: Array,
    by_row: Array,  # the layer's input, as [features / 16, rows, 16]
    panels: int,
    fan_in: int,
    width: int,
    block: Array,
    gradient: Array,
) -> None:
    rows = np.empty(panels * WIDTH, np.uint64)
    for row in range(len(rows)):
        rows[row] = row // WIDTH * WIDTH * width + row % WIDTH
    vectors = multiples(width, WIDTH)
    for first in range(0, fan_in, WIDTH):
        _fill(block, width)
        add_product(delta, vectors, rows, by_row[first * len(rows) :], block, vectors, vectors[:1])
        for line in range(width):
            if first + WIDTH <= fan_in:
                store(gradient, line * fan_in + first, load(block, line * WIDTH))
            else:
                for i in range(fan_in - first):
                    gradient[np.uint64(line * fan_in + first + i)] = block[
                        np.uint64(line * WIDTH + i)
                    ]


@kernel
def _bias_gradient(delta: Array, panels: int, spare: Array, gradient: Array) -> None:
    for line in range(len(gradient)):
        total = zeros()
        for panel in range(panels):
            total = add(total, load(delta, (panel * len(gradient) + line) * WIDTH))
        store(spare, 0, total)
        gradient[line] = spare[:WIDTH].sum()
