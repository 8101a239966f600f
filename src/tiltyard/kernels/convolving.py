"""A batch of images through several convolutions and back, on one thread or more."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import pairwise
from typing import TypeVar

import numpy as np

from tiltyard.kernels.convolution import LeakyConvolution
from tiltyard.specs import Array

T = TypeVar("T")
Layers = Sequence[LeakyConvolution]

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
