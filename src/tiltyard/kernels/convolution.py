"""Unpadded convolutions with a leaky ReLU, as products that read each patch where it lies.

Arrays are contiguous float32, and indices count through them unchecked, whatever their shape.

The output, the weights' gradient and the input's gradient are one product with different tables
of offsets. Outputs are [N, H, W, channels], with zeros that fill the channels up to whole vectors.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import pairwise
from typing import TypeVar

import numpy as np

from tiltyard.kernels.jit import kernel
from tiltyard.kernels.vectors import (
    WIDTH,
    add_product,
    add_to,
    load,
    multiples,
    multiply_add,
    store,
    zeros,
)
from tiltyard.specs import Array

LEAK = 0.01
_BLOCK_PATCHES = 48  # small images are taken several at a time, so that the loops are long
f32 = np.float32
T = TypeVar("T")


class LeakyConvolution:
    """One layer's tables. Weights are [outputs, channels, size, size], as torch has them."""

    def __init__(
        self, shape: Sequence[int], wanted: Sequence[int], size: int, stride: int, is_first: bool
    ) -> None:
        """The shapes of the input and of the output are [C, H, W].

        The first layer reads that order, and the others read outputs.
        """
        (channels, height, width), (outputs, rows, columns) = shape, wanted
        self._channels = channels if is_first else _whole_vectors(channels)
        deep, across = (height * width, 1) if is_first else (1, self._channels)
        down, image = width * across, self._channels * height * width
        self._output_shape = (rows, columns, _whole_vectors(outputs))
        self.multiply_adds = rows * columns * outputs * channels * size * size  # for one image
        self._block = math.ceil(_BLOCK_PATCHES / (rows * columns))
        self._patches = _offsets(
            (self._block, image), (rows, stride * down), (columns, stride * across)
        )
        taps = _offsets((channels, deep), (size, down), (size, across))
        self._order = np.argsort(taps).astype(np.uint64)  # neighbours in memory share a tile
        self._taps = taps[self._order]
        self._tables = (self._block, self._patches, self._taps, self._order)
        self._tap_vectors = _offsets((size, down), (size, across), (self._channels // WIDTH, WIDTH))

    def forward(self, maps: Array, weight: Array, bias: Array) -> Array:
        """Bytes are read as byte / 255."""
        outputs = np.empty((len(maps), *self._output_shape), f32)
        _forward(_lines(maps), *self._tables, _lines(weight), bias, _lines(outputs))
        return outputs

    def backward(
        self, maps: Array, weight: Array, outputs: Array, delta: Array
    ) -> tuple[Array, Array]:
        """The gradients of the weight and the bias.

        `delta` comes as the gradient of `outputs`, and is left as that before the activation.
        """
        gradient = np.empty(weight.shape, f32)
        results = _lines(outputs), _lines(delta), _lines(gradient)
        return gradient, _backward(_lines(maps), *self._tables, *results)

    def input_gradient(self, maps: Array, weight: Array, delta: Array) -> Array:
        """After `backward`, and not for the first layer."""
        matrix = np.zeros((len(weight), *weight.shape[2:], self._channels), f32)
        matrix[..., : weight.shape[1]] = weight.transpose(0, 2, 3, 1)
        gradient = np.empty_like(maps)
        tables = (self._block, self._patches, self._tap_vectors)
        _spread(_lines(delta), delta.shape[3], *tables, _lines(matrix), _lines(gradient))
        return gradient


def _whole_vectors(channels: int) -> int:
    return math.ceil(channels / WIDTH) * WIDTH


def _offsets(*axes: tuple[int, int]) -> Array:
    """Of every point in a grid, given each axis's length and step."""
    lengths, steps = zip(*axes, strict=True)
    offsets: Array = np.array(steps) @ np.indices(lengths).reshape(len(axes), -1)
    return offsets.astype(np.uint64)


def _lines(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:]))


@kernel
def _read(maps: Array, floats: Array) -> None:
    scale = f32(1 / 255) if maps.itemsize == 1 else f32(1)
    for i in range(len(maps)):
        floats[i] = f32(maps[i]) * scale


@kernel
def _forward(
    maps: Array,
    block: int,
    patches: Array,
    taps: Array,
    order: Array,  # where each tap lies in a line of `weight`
    weight: Array,
    given_bias: Array,
    outputs: Array,
) -> None:
    width = -(-len(weight) // WIDTH) * WIDTH
    weights, bias = np.zeros(len(taps) * width, f32), np.zeros(width, f32)
    for output in range(len(weight)):
        bias[output] = given_bias[output]
        for tap in range(len(taps)):
            weights[tap * width + output] = weight[output, order[tap]]
    floats = np.empty(block * maps.shape[1], f32)
    lines, columns = multiples(len(patches), width), multiples(width // WIDTH, WIDTH)
    for start in range(0, len(maps), block):
        _read(maps[start : start + block].ravel(), floats)
        values = outputs[start : start + block].ravel()
        for line in range(0, len(values), width):
            for column in range(0, width, WIDTH):
                store(values, line + column, load(bias, column))
        add_product(floats, patches[: len(values) // width], taps, weights, values, lines, columns)
        for i in range(len(values)):
            values[i] *= f32(1) if values[i] > 0 else f32(LEAK)


@kernel
def _backward(
    maps: Array,
    block: int,
    patches: Array,
    taps: Array,
    order: Array,
    outputs: Array,
    delta: Array,
    gradient: Array,
) -> Array:
    """Write the weight's gradient, and return the bias's."""
    width = -(-len(gradient) // WIDTH) * WIDTH
    weights, bias = np.zeros(len(taps) * width, f32), np.zeros(width, f32)
    floats = np.empty(block * maps.shape[1], f32)
    lines, columns = multiples(len(taps), width), multiples(width // WIDTH, WIDTH)
    for start in range(0, len(maps), block):
        _read(maps[start : start + block].ravel(), floats)
        values, slopes = (
            outputs[start : start + block].ravel(),
            delta[start : start + block].ravel(),
        )
        for i in range(len(values)):
            slopes[i] *= f32(1) if values[i] > 0 else f32(LEAK)
        for column in range(0, width, WIDTH):
            total = zeros()
            for line in range(0, len(values), width):
                total = multiply_add(f32(1), load(slopes, line + column), total)
            add_to(bias, column, total)
        add_product(floats, taps, patches[: len(values) // width], slopes, weights, lines, columns)
    for output in range(len(gradient)):
        for tap in range(len(taps)):
            gradient[output, order[tap]] = weights[tap * width + output]
    return bias[: len(gradient)]


@kernel
def _spread(
    delta: Array,
    width: int,
    block: int,
    patches: Array,
    tap_vectors: Array,
    matrix: Array,
    gradient: Array,
) -> None:
    weights = matrix.ravel()
    lines, channels = multiples(len(patches), width), multiples(len(matrix), 1)
    for start in range(0, len(delta), block):
        slopes, total = (
            delta[start : start + block].ravel(),
            gradient[start : start + block].ravel(),
        )
        for i in range(len(total)):
            total[i] = 0
        used = lines[: len(slopes) // width]
        add_product(slopes, used, channels, weights, total, patches, tap_vectors)


Layers = Sequence[LeakyConvolution]


def layers_for(shape: Sequence[int], layers: Sequence[tuple[int, int, int]]) -> Layers:
    """From each one's outputs, size and stride. Edges that the next would not read are left out."""
    sides = list(shape[1:])
    for _, size, stride in layers:
        sides = [(side - size) // stride + 1 for side in sides]
    shapes: list[Sequence[int]] = []
    for outputs, size, stride in reversed(layers):
        shapes.insert(0, (outputs, *sides))
        sides = [(side - 1) * stride + size for side in sides]
    return [
        LeakyConvolution(given, wanted, size, stride, is_first=given is shape)
        for (given, wanted), (_, size, stride) in zip(
            pairwise([shape, *shapes]), layers, strict=True
        )
    ]


_WORTH_A_THREAD = 20_000_000  # multiply-adds: several times what it costs to start one


class Convolving:
    """The parameters are each layer's weight, then its bias."""

    def __init__(
        self, layers: Layers, parameters: Sequence[Array], images: Array, threads: int
    ) -> None:
        rows = len(images)
        work = rows * sum(layer.multiply_adds for layer in layers)
        count = max(min(threads, work // _WORTH_A_THREAD, rows), 1)
        self._rows = rows
        self._spans = [slice(*e) for e in pairwise(rows * i // count for i in range(count + 1))]
        self._passes = [_Pass(layers, parameters, images[span]) for span in self._spans]

    def forward(self) -> Array:
        """The last layer's maps [N, C, H, W]."""
        parts = _side_by_side([each.forward for each in self._passes])
        # Left to itself, concatenate would keep the channels last in memory.
        maps = np.empty((self._rows, *parts[0].shape[1:]), np.float32)
        return np.concatenate(parts, out=maps)

    def backward(self, gradient: Array) -> list[Array]:
        """The parameters' gradients."""
        tasks = [
            partial(each.backward, gradient[span])
            for each, span in zip(self._passes, self._spans, strict=True)
        ]
        return [reduce(np.add, parts) for parts in zip(*_side_by_side(tasks), strict=True)]


class _Pass:
    """Some images on their way through all the layers, and back."""

    def __init__(self, layers: Layers, parameters: Sequence[Array], images: Array) -> None:
        self._layers = list(zip(layers, parameters[::2], parameters[1::2], strict=True))
        self._maps = [images]

    def forward(self) -> Array:
        for layer, weight, bias in self._layers:
            self._maps.append(layer.forward(self._maps[-1], weight, bias))
        return self._maps[-1][..., : len(bias)].transpose(0, 3, 1, 2)

    def backward(self, gradient: Array) -> list[Array]:
        maps = self._maps
        delta = np.zeros_like(maps[-1])
        delta[..., : gradient.shape[1]] = gradient.transpose(0, 2, 3, 1)
        gradients: list[Array] = []
        for depth, (layer, weight, _) in reversed(list(enumerate(self._layers))):
            gradients[:0] = layer.backward(maps[depth], weight, maps[depth + 1], delta)
            if depth:
                delta = layer.input_gradient(maps[depth], weight, delta)
        return gradients


def _side_by_side(tasks: Sequence[Callable[[], T]]) -> list[T]:
    if len(tasks) == 1:
        return [tasks[0]()]
    with ThreadPoolExecutor(len(tasks) - 1, "tiltyard-convolution") as threads:
        others = [threads.submit(task) for task in tasks[1:]]
        return [tasks[0](), *(future.result() for future in others)]
