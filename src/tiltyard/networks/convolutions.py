"""The convolution kernels as one step of autograd."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tiltyard.kernels.convolution import LeakyConvolution
from tiltyard.networks.flat import array_of
from tiltyard.specs import Array

T = TypeVar("T")
Layers = Sequence[LeakyConvolution]

_WORTH_A_THREAD = 20_000_000  # multiply-adds: several times what it costs to start one


def convolve(layers: Layers, images: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """The last layer's maps [N, C, H, W]. The parameters are each layer's weight, then its bias.

    Like torch's own operations, it uses up to `torch.get_num_threads()` threads.
    """
    maps: Tensor = _Convolutions.apply(layers, images, *parameters)  # type: ignore[no-untyped-call]
    return maps


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layers: Layers, images: Tensor, *parameters: Tensor) -> Tensor:
        rows = len(images)
        work = rows * sum(layer.multiply_adds for layer in layers)
        count = max(min(torch.get_num_threads(), work // _WORTH_A_THREAD, rows), 1)
        spans = [slice(*ends) for ends in pairwise(rows * i // count for i in range(count + 1))]
        arrays, pixels = [array_of(parameter) for parameter in parameters], array_of(images)
        passes = [_Pass(layers, arrays, pixels[span]) for span in spans]
        context.passes, context.spans = passes, spans
        parts = _side_by_side([each.forward for each in passes])
        # Left to itself, concatenate would keep the channels last in memory.
        maps = np.empty((rows, *parts[0].shape[1:]), np.float32)
        return torch.from_numpy(np.concatenate(parts, out=maps))

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tasks = [
            partial(each.backward, gradient.numpy()[span])
            for each, span in zip(context.passes, context.spans, strict=True)
        ]
        sums = [reduce(np.add, parts) for parts in zip(*_side_by_side(tasks), strict=True)]
        return None, None, *map(torch.from_numpy, sums)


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
