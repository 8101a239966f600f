"""Undoing the filters of a PNG, which takes Pillow four times as long as inflating it."""

import numpy as np

from tiltyard.kernels.jit import kernel, part_of_kernel
from tiltyard.specs import Array

_SUB, _UP, _AVERAGE, _PAETH = range(1, 5)


@kernel
def unfilter(lines: Array, planes: Array) -> bool:
    """Fill `planes` [colours, H, W], and return whether every filter was a known one.

    Each of the H `lines` is its filter's number, and then W pixels of one byte a colour.
    """
    colors, height, width = planes.shape
    size, step = np.uint64(colors * width), np.uint64(colors)  # unsigned indices need no checks
    # Both begin with the black pixel that the format imagines to the left of the image.
    line, above = np.zeros(size + step, np.uint8), np.zeros(size + step, np.uint8)
    for y in range(height):
        kind, given = lines[y, 0], lines[y, 1:]
        if kind == _PAETH:
            for i in range(size):
                line[i + step] = given[i] + _paeth(line[i], above[i + step], above[i])
        elif kind == _AVERAGE:
            for i in range(size):
                line[i + step] = given[i] + (np.int64(line[i]) + np.int64(above[i + step])) // 2
        elif kind == _UP:
            for i in range(size):
                line[i + step] = given[i] + above[i + step]
        elif kind == _SUB:
            for i in range(size):
                line[i + step] = given[i] + line[i]
        elif kind == 0:
            for i in range(size):
                line[i + step] = given[i]
        else:
            return False
        for color in range(colors):
            for x in range(width):
                planes[color, y, x] = line[np.uint64((x + 1) * colors + color)]
        line, above = above, line
    return True


@part_of_kernel
def _paeth(left: np.uint8, up: np.uint8, corner: np.uint8) -> np.int64:
    """Whichever of the three is nearest to left + up - corner. Ties go to the first."""
    a, b, c = np.int64(left), np.int64(up), np.int64(corner)
    from_a, from_b, from_c = abs(b - c), abs(a - c), abs(a + b - 2 * c)
    other = b if from_b <= from_c else c
    return a if from_a <= min(from_b, from_c) else other
