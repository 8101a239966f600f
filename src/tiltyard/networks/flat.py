"""Parameters as one block of memory, and layers whose weights cost more to move than to multiply.

BLAS would repack the matrix first, and blocks of adjoining lines would defeat the prefetcher.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.kernels.jit import kernel
from tiltyard.specs import Array

_OFFERS = "offered_factors"
FEW_ROWS = 6  # with more, BLAS is the faster
f32 = np.float32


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


@kernel
def wide_outputs(inputs: Array, weight: Array, bias: Array) -> Array:
    """inputs @ weight.T + bias"""
    outputs = np.empty((len(inputs), len(weight)), f32)
    # Memory delivers four distant runs faster than one. At an edge, the last line or row repeats.
    apart, last = (len(weight) + 3) // 4, len(weight) - 1
    for j0 in range(apart):
        j1, j2, j3 = min(j0 + apart, last), min(j0 + 2 * apart, last), min(j0 + 3 * apart, last)
        for r0 in range(0, len(inputs), 2):
            r1 = min(r0 + 1, len(inputs) - 1)
            a0, a1, a2, a3 = b0, b1, b2, b3 = bias[j0], bias[j1], bias[j2], bias[j3]
            for i in range(weight.shape[1]):
                x, y = inputs[r0, i], inputs[r1, i]
                w0, w1, w2, w3 = weight[j0, i], weight[j1, i], weight[j2, i], weight[j3, i]
                a0, a1, a2, a3 = a0 + w0 * x, a1 + w1 * x, a2 + w2 * x, a3 + w3 * x
                b0, b1, b2, b3 = b0 + w0 * y, b1 + w1 * y, b2 + w2 * y, b3 + w3 * y
            outputs[r0, j0], outputs[r0, j1], outputs[r0, j2], outputs[r0, j3] = a0, a1, a2, a3
            outputs[r1, j0], outputs[r1, j1], outputs[r1, j2], outputs[r1, j3] = b0, b1, b2, b3
    return outputs


@kernel
def wide_input_gradient(delta: Array, weight: Array) -> Array:
    """delta @ weight"""
    gradient = np.zeros((len(delta), weight.shape[1]), f32)
    for line in range(len(weight)):
        for row in range(len(delta)):
            factor = delta[row, line]
            for i in range(weight.shape[1]):
                gradient[row, i] += factor * weight[line, i]
    return gradient


def apply_wide(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """layer(inputs), but the weight's gradient reaches flat memory as its two factors."""
    outputs: Tensor = _WideLinear.apply(inputs, layer.weight, layer.bias)  # type: ignore[no-untyped-call]
    return outputs


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        context.weight = weight
        if _suits_kernels(inputs) and inputs.shape[1:] == weight.shape[1:]:
            return torch.from_numpy(wide_outputs(*map(array_of, (inputs, weight, bias))))
        return functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, delta: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        (inputs,), weight = context.saved_tensors, context.weight
        if not context.needs_input_grad[0]:
            below = None
        elif _suits_kernels(inputs) and not torch.is_grad_enabled():  # no second derivative follows
            below = torch.from_numpy(wide_input_gradient(array_of(delta), array_of(weight)))
        else:
            below = delta @ weight
        is_taken = offer_factors(weight, Factors(delta.detach(), inputs.detach()))
        return below, None if is_taken else delta.T @ inputs, delta.sum(0)


def _suits_kernels(inputs: Tensor) -> bool:
    return inputs.is_cpu and inputs.dtype == torch.float32 and len(inputs) <= FEW_ROWS
