"""The ONNX form of image encoders, and of the layers that a user's own encoder may have."""

import torch
from torch import Tensor, nn

from tiltyard.errors import CheckpointError
from tiltyard.export.graph import Graph, bias_of
from tiltyard.networks.own_encoder import OwnEncoder
from tiltyard.networks.visual import ImageEncoder, ResidualBlock

_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Sigmoid, nn.Tanh)
_DROPOUTS = (nn.Dropout, nn.Dropout2d)  # active ones were refused when the encoder was made
_ON_MAPS = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_ON_VECTORS = (nn.Linear, nn.LayerNorm)
_KNOWN = (nn.Sequential, nn.Identity, nn.Flatten, *_ON_MAPS, *_ON_VECTORS, *_ACTIVATIONS)
# The only values of these options that are exported.
_OPTIONS = {
    "dilation": (1, (1, 1)),
    "groups": (1,),
    "padding_mode": ("zeros",),
    "ceil_mode": (False,),
    "divisor_override": (None,),
    "output_size": (1, (1, 1)),
    "start_dim": (1,),
    "end_dim": (-1,),
}


class NoOnnxFormError(CheckpointError):
    """A user's encoder has a layer that cannot be exported."""


def own_layers(graph: Graph, encoder: OwnEncoder, values: str) -> str:
    device = next((parameter.device for parameter in encoder.parameters()), None)
    example = torch.zeros(1, *encoder.shape, device=device)
    for name, layer in encoder.module.named_modules(remove_duplicate=False):
        if obstacle := _obstacle(layer, example):
            place = f"layer {name}" if name else "outermost module"
            raise NoOnnxFormError(
                f"{encoder.label} cannot be exported to ONNX: its {place} "
                f"({type(layer).__name__}) {obstacle}."
            )
        if isinstance(layer, nn.Sequential):
            continue  # its layers come next, in their order
        with torch.no_grad():
            rank, example = example.ndim, layer(example)
        if not isinstance(layer, nn.Flatten):
            values = layer_form(graph, layer, values)
        elif rank > 2:
            values = graph.reshape(values, -1, example.shape[1])
    return values


def _obstacle(layer: nn.Module, example: Tensor) -> str | None:
    # By exact class, since a subclass may compute anything.
    if type(layer) not in (*_KNOWN, *_DROPOUTS):
        return f"is none of {', '.join(kind.__name__ for kind in _KNOWN)}"
    has_parts = not isinstance(layer, nn.Sequential) and any(True for _ in layer.children())
    if has_parts or layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "has a hook or a forward of its own"
    for option, exported in _OPTIONS.items():
        if getattr(layer, option, exported[0]) not in exported:
            return f"has {option}={getattr(layer, option)!r}, and not {exported[0]!r}"
    if isinstance(layer, _ON_VECTORS) and example.ndim != 2:
        return "needs a Flatten before it"
    if isinstance(layer, _ON_MAPS) and example.ndim != 4:
        return "is not given an image"
    if isinstance(layer, nn.MaxPool2d | nn.AvgPool2d) and _pair(layer.padding) != (0, 0):
        return "has padding"
    if isinstance(layer, nn.Conv2d) and isinstance(layer.padding, str):
        return f"has padding={layer.padding!r}, and not a number"
    # Barracuda swaps the two strides.
    for option in ("kernel_size", "stride", "padding"):
        if len(set(_pair(getattr(layer, option, 1)))) > 1:
            return f"has {option}={getattr(layer, option)}, and not one number for both sides"
    return None


def layer_form(graph: Graph, layer: nn.Module, values: str) -> str:
    match layer:
        case ImageEncoder():
            for stage in layer.stages:
                values = layer_form(graph, stage, values)
            flat = graph.reshape(values, -1, layer.dense.in_features)
            return layer_form(graph, layer.activation, graph.linear(flat, layer.dense))
        case ResidualBlock():
            change = layer_form(graph, layer.first, graph.swish(values))
            change = layer_form(graph, layer.second, graph.swish(change))
            return graph.apply("Add", values, change)
        case nn.Linear():
            return graph.linear(values, layer)
        case nn.LayerNorm():
            values = graph.layer_norm(values, axis=1, epsilon=layer.eps)
            for operator, operand in (("Mul", layer.weight), ("Add", layer.bias)):
                if operand is not None:
                    values = graph.apply(operator, values, operand)
            return values
        case nn.Conv2d():
            return graph.apply(
                "Conv",
                values,
                layer.weight,
                bias_of(layer),
                kernel_shape=layer.kernel_size,
                strides=layer.stride,
                pads=2 * layer.padding,
            )
        case nn.MaxPool2d() | nn.AvgPool2d():
            return graph.apply(
                "MaxPool" if isinstance(layer, nn.MaxPool2d) else "AveragePool",
                values,
                kernel_shape=_pair(layer.kernel_size),
                strides=_pair(layer.stride),
                pads=[0, 0, 0, 0],
            )
        case nn.AdaptiveAvgPool2d():
            return graph.apply("GlobalAveragePool", values)
        case nn.LeakyReLU():
            return graph.apply("LeakyRelu", values, alpha=float(layer.negative_slope))
        case nn.ELU():
            return graph.apply("Elu", values, alpha=float(layer.alpha))
        case nn.ReLU():
            return graph.apply("Relu", values)
        case nn.Sigmoid():
            return graph.apply("Sigmoid", values)
        case nn.Tanh():
            return graph.apply("Tanh", values)
        case nn.SiLU():
            return graph.swish(values)
        case nn.Identity() | nn.Dropout() | nn.Dropout2d():
            return values
    raise TypeError(f"{layer} has no ONNX form")


def _pair(size: int | tuple[int, ...]) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)
