"""The layers that all of mlagents-learn's networks are made of, under our names."""

import re

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

ATTENTION = {"fc_q": "query", "fc_k": "key", "fc_v": "value", "fc_out": "output"}
_HYPER = {"0": "first", "2": "second", "5": "last"}
_RESIDUAL = {"1": "first", "3": "second"}


class UnknownLayerError(Exception):
    """A plugin or a changed copy of ML-Agents has made it, or a release before 0.25."""


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def within(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def stacked(tensors: Tensors, layers: list[str]) -> Tensors:
    """One linear layer that gives the outputs of all these, side by side."""
    return {
        kind: torch.cat([tensors[f"{layer}.{kind}"] for layer in layers])
        for kind in ("weight", "bias")
    }


def normalizers_of(body: Tensors) -> dict[int, Tensor]:
    """By sensor position, in the form of `Moments.state`."""
    states, plain = {}, _without_repeats(body)
    for name in plain:
        if found := re.fullmatch(r"(processors\.(\d+)\.normalizer\.)running_mean", name):
            own = under(found[1], plain)
            # Despite its name, running_variance is the sum of squared deviations.
            parts = own["normalization_steps"], own["running_mean"], own["running_variance"]
            count, mean, squares = parts
            if count.ndim or mean.shape != squares.shape or count <= 0 or (squares <= 0).any():
                raise ValueError(name)
            states[int(found[2])] = torch.cat([part.double().flatten() for part in parts])
    return states


def body_of(body: Tensors) -> Tensors:
    """Without its normalisers."""
    body = {name: t for name, t in _without_repeats(body).items() if ".normalizer." not in name}
    buffers = sorted({int(name.split(".")[1]) for name in body if ".self_ent_encoder." in name})
    return {_body_name(name, body, buffers): tensor for name, tensor in body.items()}


def _without_repeats(body: Tensors) -> Tensors:
    """Each sensor's encoder is listed twice, or in 0.25 only under its shorter name."""
    return {name.removeprefix("observation_encoder."): tensor for name, tensor in body.items()}


def _body_name(name: str, body: Tensors, buffers: list[int]) -> str:
    *layer, kind = name.split(".")
    match layer:
        case ["processors", sensor, "conv_layers" | "sequential", stage]:
            return f"images.{sensor}.stages.{stage}.{kind}"
        case ["processors", sensor, "sequential", stage, "layers", place] if place in _RESIDUAL:
            return f"images.{sensor}.stages.{stage}.{_RESIDUAL[place]}.{kind}"
        case ["processors", sensor, "dense"] | ["processors", sensor, "dense", "0"]:
            return f"images.{sensor}.dense.{kind}"
        case ["processors", sensor, "self_ent_encoder", "seq_layers", "0"]:
            return f"attention.embeddings.{buffers.index(int(sensor))}.{kind}"
        case ["x_self_encoder", "seq_layers", "0"]:
            return f"attention.own.{kind}"
        case ["rsa", part] if part in ATTENTION:
            return f"attention.{ATTENTION[part]}.{kind}"
        case ["_body_endoder", "layers", _, "hypernet", place] if place in _HYPER:
            return f"hyper.{_HYPER[place]}.{kind}"
        case ["_body_endoder", "layers", _] if ".".join([*layer, "weight"]) not in body:
            return f"hyper.{kind}"
        case ["_body_endoder" | "linear_encoder", "seq_layers" | "layers", place]:
            return f"layers.{int(place) // 2}.{kind}"  # an activation follows each
        case ["lstm", "lstm"] if kind.endswith("_l0"):
            return f"lstm.{kind.removesuffix('_l0')}"
    raise UnknownLayerError(name)
