"""The five image encoders of ML-Agents."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from tiltyard.kernels.convolution import LEAK, Convolving, Layers, layers_for
from tiltyard.networks.flat import apply_wide, array_of
from tiltyard.networks.layers import Convolution, kaiming_linear
from tiltyard.settings.network import VisualEncoder

SMALLEST_SIDE: Mapping[VisualEncoder, int] = {
    VisualEncoder.SIMPLE: 20,
    VisualEncoder.NATURE_CNN: 36,
    VisualEncoder.RESNET: 15,
    VisualEncoder.MATCH3: 5,
    VisualEncoder.FULLY_CONNECTED: 1,
}

# Output channels, kernel size and stride of each convolution.
_CONVOLUTIONS = {
    VisualEncoder.SIMPLE: ((16, 8, 4), (32, 4, 2)),
    VisualEncoder.NATURE_CNN: ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    VisualEncoder.MATCH3: ((35, 3, 1), (144, 3, 1)),
    VisualEncoder.FULLY_CONNECTED: (),
}
_RESNET_CHANNELS = (16, 32, 32)
_POOL_KERNEL, _POOL_STRIDE = 3, 2


def has_kernels(kind: VisualEncoder) -> bool:
    return bool(_CONVOLUTIONS.get(kind))


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, generator: Generator) -> None:
        super().__init__()
        self.first = Convolution(channels, channels, 3, 1, 1, generator)
        self.second = Convolution(channels, channels, 3, 1, 1, generator)

    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = self.second(functional.silu(self.first(functional.silu(maps))))
        return maps + change


class ImageEncoder(nn.Module):
    """Turns [N, C, H, W] into [N, width]. Bytes are read as byte / 255.

    On the CPU, kernels take the place of `stages`, except in a resnet. Images that require a
    gradient always go through `stages`, and so can be differentiated twice.
    """

    def __init__(
        self, shape: tuple[int, ...], kind: VisualEncoder, width: int, generator: Generator
    ) -> None:
        super().__init__()
        channels, *sides = shape
        # Channels last halves the resnet's forward time on a CPU, and gains the others nothing.
        self.channels_last = kind is VisualEncoder.RESNET
        self.stages = nn.Sequential()
        self._shape = tuple(shape)
        self.kernels = layers_for(shape, _CONVOLUTIONS.get(kind, ()))
        if kind is VisualEncoder.RESNET:
            for outputs in _RESNET_CHANNELS:
                self.stages.append(Convolution(channels, outputs, 3, 1, 1, generator))
                self.stages.append(nn.MaxPool2d(_POOL_KERNEL, _POOL_STRIDE))
                self.stages.append(ResidualBlock(outputs, generator))
                self.stages.append(ResidualBlock(outputs, generator))
                channels, sides = outputs, _shrink(sides, _POOL_KERNEL, _POOL_STRIDE)
            self.stages.append(nn.SiLU())
        else:
            for outputs, kernel, stride in _CONVOLUTIONS[kind]:
                self.stages.append(Convolution(channels, outputs, kernel, stride, 0, generator))
                self.stages.append(nn.LeakyReLU(LEAK, inplace=True))
                channels, sides = outputs, _shrink(sides, kernel, stride)
        self.dense = kaiming_linear(channels * math.prod(sides), width, generator, gain=1.41)
        self.activation = nn.ReLU() if kind is VisualEncoder.RESNET else nn.LeakyReLU()

    def forward(self, images: Tensor) -> Tensor:
        encoded: Tensor = self.activation(apply_wide(self.dense, self._maps(images).flatten(1)))
        return encoded

    def _maps(self, images: Tensor) -> Tensor:
        if self._suits_kernels(images):
            return convolve(self.kernels, images, list(self.stages.parameters()))
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        if images.dtype == torch.uint8:
            images = images.float().mul_(1 / 255)
        maps: Tensor = self.stages(images)
        return maps

    def _suits_kernels(self, images: Tensor) -> bool:
        return (
            bool(self.kernels)
            and images.is_cpu
            and not images.requires_grad
            and images.dtype in (torch.uint8, torch.float32)
            and images.shape[1:] == self._shape  # kernels check no bounds
        )


def dense_inputs(shape: tuple[int, ...], kind: VisualEncoder) -> int:
    """What an encoder's dense layer would take, without building it."""
    channels, *sides = shape
    pools = [(outputs, _POOL_KERNEL, _POOL_STRIDE) for outputs in _RESNET_CHANNELS]
    for outputs, kernel, stride in _CONVOLUTIONS.get(kind, pools):
        channels, sides = outputs, _shrink(sides, kernel, stride)
    return channels * math.prod(max(side, 0) for side in sides)


def _shrink(sides: list[int], kernel: int, stride: int) -> list[int]:
    return [(side - kernel) // stride + 1 for side in sides]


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
