"""Unpadded convolutions with a leaky ReLU, as products that read each patch where it lies.

The output, the weights' gradient and the input's gradient are one product with different tables
of offsets. Outputs are [N, H, W, channels], with zeros that fill the channels up to whole vectors.
"""

import math

import numpy as np

from tiltyard.kernels.vectors import WIDTH, add_to, load, multiply_add, zeros
from tiltyard.maths.jit import kernel
from tiltyard.specs import Array

LEAK = 0.01
_TILE_ROWS = 6  # with AVX2, the sums then take 12 of the 16 registers
_BLOCK_PATCHES = 48  # small images are taken several at a time, so that the loops are long
f32 = np.float32


class LeakyConvolution:
    """One layer's tables. Weights are [outputs, channels, size, size], as torch has them."""

    def __init__(
        self, shape: tuple[int, ...], outputs: int, size: int, stride: int, is_first: bool
    ) -> None:
        """`shape` is [C, H, W]. The first layer reads that order, and the others read outputs."""
        channels, height, width = shape
        self._channels = channels if is_first else _whole_vectors(channels)
        deep, across = (height * width, 1) if is_first else (1, self._channels)
        down, image = width * across, self._channels * height * width
        rows, columns = (height - size) // stride + 1, (width - size) // stride + 1
        self._output_shape = (rows, columns, _whole_vectors(outputs))
        self.multiply_adds = rows * columns * outputs * channels * size * size  # for one image
        self._block = math.ceil(_BLOCK_PATCHES / (rows * columns))
        self._patches = _offsets(
            (self._block, image), (rows, stride * down), (columns, stride * across)
        )
        taps = _offsets((channels, deep), (size, down), (size, across))
        self._order = np.argsort(taps)  # neighbours in memory share a tile
        self._taps = taps[self._order]
        self._tap_vectors = _offsets((size, down), (size, across), (self._channels // WIDTH, WIDTH))

    def forward(self, maps: Array, weight: Array, bias: Array) -> Array:
        """Bytes are read as byte / 255."""
        matrix = np.zeros((len(self._taps) + 1, self._output_shape[2]), f32)
        matrix[:-1, : len(weight)] = _lines(weight).T[self._order]
        matrix[-1, : len(weight)] = bias
        outputs = np.empty((len(maps), *self._output_shape), f32)
        _forward(_lines(maps), self._block, self._patches, self._taps, matrix, _lines(outputs))
        return outputs

    def backward(
        self, maps: Array, weight: Array, outputs: Array, delta: Array
    ) -> tuple[Array, Array]:
        """The gradients of the weight and the bias.

        `delta` comes as the gradient of `outputs`, and is left as that before the activation.
        """
        matrix = np.zeros((len(self._taps) + 1, self._output_shape[2]), f32)
        tables = (self._block, self._patches, self._taps)
        _backward(_lines(maps), *tables, _lines(outputs), _lines(delta), matrix)
        gradient = np.empty(weight.shape, f32)
        _lines(gradient).T[self._order] = matrix[:-1, : len(weight)]
        return gradient, matrix[-1, : len(weight)]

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
def _steps(count: int, step: int) -> Array:
    offsets = np.empty(count, np.uint64)  # unsigned, or numba would check each for wrapping
    for i in range(count):
        offsets[i] = i * step
    return offsets


@kernel
def _add_product(
    left: Array,
    rows: Array,
    terms: Array,
    right: Array,  # a line for each term, of one vector for each column
    total: Array,
    total_rows: Array,
    total_columns: Array,
) -> None:
    """total[total_rows[i] + total_columns[j]] += left[rows[i] + terms[k]] * right[k, j], over k."""
    last, width = len(rows) - 1, len(total_columns) * WIDTH
    for i in range(0, len(rows), _TILE_ROWS):
        # At the edge, the last row is repeated and its copies are dropped.
        r0, r1, r2 = rows[i], rows[min(i + 1, last)], rows[min(i + 2, last)]
        r3, r4, r5 = rows[min(i + 3, last)], rows[min(i + 4, last)], rows[min(i + 5, last)]
        for j in range(len(total_columns)):
            s0 = s1 = s2 = s3 = s4 = s5 = zeros()
            for k in range(len(terms)):
                term, vector = terms[k], load(right, k * width + j * WIDTH)
                s0 = multiply_add(left[r0 + term], vector, s0)
                s1 = multiply_add(left[r1 + term], vector, s1)
                s2 = multiply_add(left[r2 + term], vector, s2)
                s3 = multiply_add(left[r3 + term], vector, s3)
                s4 = multiply_add(left[r4 + term], vector, s4)
                s5 = multiply_add(left[r5 + term], vector, s5)
            sums = (s0, s1, s2, s3, s4, s5)
            for row in range(_TILE_ROWS):
                if i + row <= last:
                    add_to(total, total_rows[i + row] + total_columns[j], sums[row])


@kernel
def _read(maps: Array, floats: Array) -> None:
    scale = f32(1 / 255) if maps.itemsize == 1 else f32(1)
    for i in range(len(maps)):
        floats[i] = f32(maps[i]) * scale


@kernel
def _forward(
    maps: Array, block: int, patches: Array, taps: Array, matrix: Array, outputs: Array
) -> None:
    """The last line of `matrix` is the bias."""
    width, weights, bias = matrix.shape[1], matrix.ravel(), matrix[-1]
    floats = np.empty(block * maps.shape[1], f32)
    lines, columns = _steps(len(patches), width), _steps(width // WIDTH, WIDTH)
    for start in range(0, len(maps), block):
        _read(maps[start : start + block].ravel(), floats)
        values = outputs[start : start + block].ravel()
        for i in range(len(values)):
            values[i] = 0
        for line in range(0, len(values), width):
            for column in range(0, width, WIDTH):
                add_to(values, line + column, load(bias, column))
        _add_product(floats, patches[: len(values) // width], taps, weights, values, lines, columns)
        for i in range(len(values)):
            values[i] *= f32(1) if values[i] > 0 else f32(LEAK)


@kernel
def _backward(
    maps: Array,
    block: int,
    patches: Array,
    taps: Array,
    outputs: Array,
    delta: Array,
    matrix: Array,
) -> None:
    width, weights, bias = matrix.shape[1], matrix.ravel(), matrix[-1]
    floats = np.empty(block * maps.shape[1], f32)
    lines, columns = _steps(len(taps), width), _steps(width // WIDTH, WIDTH)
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
        _add_product(floats, taps, patches[: len(values) // width], slopes, weights, lines, columns)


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
    lines, channels = _steps(len(patches), width), _steps(len(matrix), 1)
    for start in range(0, len(delta), block):
        slopes, total = (
            delta[start : start + block].ravel(),
            gradient[start : start + block].ravel(),
        )
        for i in range(len(total)):
            total[i] = 0
        used = lines[: len(slopes) // width]
        _add_product(slopes, used, channels, weights, total, patches, tap_vectors)
