"""The parameters of several modules as one block of memory."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class FlatParameters:
    """Makes each parameter a view of `values`, so that one pass can step, send or save them all.

    Move the modules to their device first. A parameter that modules share is held once.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.parameters: list[nn.Parameter] = list(nn.ModuleList(modules).parameters())
        self.values = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        self.gradient = torch.zeros_like(self.values)
        self._gradients: dict[Tensor, Tensor] = {}
        start = 0
        for parameter in self.parameters:
            span = slice(start, start + parameter.numel())
            parameter.data = self.values[span].view(parameter.shape)
            self._gradients[parameter] = self.gradient[span].view(parameter.shape)
            start = span.stop

    def gradient_of(self, parameter: Tensor) -> Tensor:
        """The part of `gradient` that belongs to a parameter, in its shape."""
        return self._gradients[parameter]
