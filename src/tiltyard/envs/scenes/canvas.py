"""A square picture that is drawn on in a scene's own coordinates."""

import numpy as np
from PIL import Image, ImageDraw

from tiltyard.specs import Array

Colour = tuple[int, int, int]

PIXELS = 320  # a multiple of 16, as video encoders like
_OVERSAMPLING = 2  # Pillow does not smooth edges
_BACKGROUND = (30, 33, 41)


class Canvas:
    """Points are complex numbers: x runs to the right and y upwards."""

    def __init__(self, width: float, centre: complex = 0) -> None:
        self._image = Image.new("RGB", (PIXELS * _OVERSAMPLING,) * 2, _BACKGROUND)
        self._pen = ImageDraw.Draw(self._image)
        self._scale = self._image.width / width
        self._top_left = centre + width * (-1 + 1j) / 2

    def box(self, centre: complex, width: float, height: float, colour: Colour) -> None:
        self._pen.rectangle(self._bounds(centre, width, height), colour)

    def disc(self, centre: complex, radius: float, colour: Colour) -> None:
        self._pen.ellipse(self._bounds(centre, 2 * radius, 2 * radius), colour)

    def line(self, start: complex, end: complex, width: float, colour: Colour) -> None:
        ends = [self._place(start), self._place(end)]
        self._pen.line(ends, colour, max(round(width * self._scale), 1))

    def pixels(self) -> Array:
        """[height, width, 3] uint8."""
        return np.array(self._image.reduce(_OVERSAMPLING))

    def _place(self, point: complex) -> tuple[float, float]:
        offset = (point - self._top_left) * self._scale
        return offset.real, -offset.imag

    def _bounds(self, centre: complex, width: float, height: float) -> list[tuple[float, float]]:
        to_corner = complex(width, -height) / 2
        return [self._place(centre - to_corner), self._place(centre + to_corner)]
