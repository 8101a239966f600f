"""The parameters of several modules as one block of memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tiltyard.kernels.wide import FEW_ROWS
from tiltyard.specs import Array

_OFFERS = "offered_factors"


class Factors(NamedTuple):
    """A matrix's gradient, as left.T @ right."""

    left: Tensor  # [terms, rows]
    right: Tensor  # [terms, columns]

    def multiply_into(self, place: Tensor) -> None:
        # Zeroing fetches the memory in order. BLAS's scattered stores would each wait for it.
        place.zero_().addmm_(self.left.T, self.right)


class FlatParameters:
    """Makes each parameter a view of `values`, so that one pass can step, send or save them all.

    Move the modules to their device first. A parameter that modules share is held once.

    A huge gradient of a few terms stays in `factors`, and its part of `written_gradient` is stale.
    An optimiser that takes those two saves writing megabytes and reading them back.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.parameters: list[nn.Parameter] = list(nn.ModuleList(modules).parameters())
        self.values = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        self.written_gradient = torch.zeros_like(self.values)
        self.factors: dict[Tensor, Factors] = {}
        self._gradients: dict[Tensor, Tensor] = {}
        start = 0
        for parameter in self.parameters:
            span = slice(start, start + parameter.numel())
            parameter.data = self.values[span].view(parameter.shape)
            self._gradients[parameter] = self.written_gradient[span].view(parameter.shape)
            start = span.stop

    @property
    def gradient(self) -> Tensor:
        """The whole gradient, to read or to change. Ask again after each `write_gradient`."""
        while self.factors:
            parameter, factors = self.factors.popitem()
            factors.multiply_into(self._gradients[parameter])
        return self.written_gradient

    def write_gradient(self, loss: Tensor, parameters: Sequence[Tensor]) -> None:
        """Set these parameters' part of `gradient`, and leave the rest alone."""
        parameters = [each for each in parameters if each.requires_grad]  # frozen ones stay zero
        for parameter in parameters:
            vars(parameter)[_OFFERS] = []
        try:
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        finally:
            offers = [vars(parameter).pop(_OFFERS) for parameter in parameters]
        for parameter, gradient, offered in zip(parameters, gradients, offers, strict=True):
            self.factors.pop(parameter, None)
            place = self._gradients[parameter]
            if offered:
                factors = Factors(*(torch.cat(parts) for parts in zip(*offered, strict=True)))
                if gradient is None and place.is_cpu and len(factors.left) <= FEW_ROWS:
                    self.factors[parameter] = factors
                    continue
                factors.multiply_into(place)
                if gradient is not None:
                    place += gradient
            elif gradient is None:
                place.zero_()
            else:
                place.copy_(gradient)


def offer_factors(parameter: Tensor, factors: Factors) -> bool:
    """In a backward pass: whether `write_gradient` takes these, in place of their product."""
    offers: list[Factors] | None = vars(parameter).get(_OFFERS)
    if offers is not None:
        offers.append(factors)
    return offers is not None


def array_of(tensor: Tensor) -> Array:
    """As kernels take it. It is a view, if the tensor is contiguous."""
    return tensor.detach().contiguous().numpy()
