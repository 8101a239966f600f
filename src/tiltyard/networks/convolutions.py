"""The convolution kernels as one step of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tiltyard.kernels.convolving import Convolving, Layers
from tiltyard.networks.flat import array_of


def convolve(layers: Layers, images: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """The last layer's maps [N, C, H, W]. The parameters are each layer's weight, then its bias.

    Like torch's own operations, it uses up to `torch.get_num_threads()` threads.
    """
    maps: Tensor = _Convolutions.apply(layers, images, *parameters)  # type: ignore[no-untyped-call]
    return maps


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layers: Layers, images: Tensor, *parameters: Tensor) -> Tensor:
        arrays = [array_of(parameter) for parameter in parameters]
        context.convolving = Convolving(layers, arrays, array_of(images), torch.get_num_threads())
        return torch.from_numpy(context.convolving.forward())

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(torch.from_numpy, context.convolving.backward(gradient.numpy()))
