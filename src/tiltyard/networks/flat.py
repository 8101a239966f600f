"""The parameters of several modules as one block of memory."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_PLACE = "gradient_place"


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

    def write_gradient(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """Set these parameters' part of `gradient`, and leave the rest alone."""
        for parameter in parameters:
            vars(parameter)[_PLACE] = self._gradients[parameter]
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            take_gradient_place(parameter)
            if gradient.data_ptr() != self._gradients[parameter].data_ptr():
                self._gradients[parameter].copy_(gradient)


def take_gradient_place(parameter: Tensor) -> Tensor | None:
    """During `write_gradient`, where a layer may put this gradient. Only the first to ask may."""
    place: Tensor | None = vars(parameter).pop(_PLACE, None)
    return place
