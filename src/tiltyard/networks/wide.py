"""Linear layers with megabytes of weights, which cost more to move than to multiply."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.kernels.wide import FEW_ROWS, wide_input_gradient, wide_outputs
from tiltyard.networks.flat import Factors, array_of, offer_factors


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
