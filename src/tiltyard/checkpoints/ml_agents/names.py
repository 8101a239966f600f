"""The tensors of mlagents-learn's modules, under our names and in our layout."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Modules = Mapping[str, Tensors]  # a checkpoint's state dictionaries

_HEADS = "value_heads.value_heads."
_ATTENTION = {"fc_q": "query", "fc_k": "key", "fc_v": "value", "fc_out": "output"}
_HYPER = {"0": "first", "2": "second", "5": "last"}
_RESIDUAL = {"1": "first", "3": "second"}


class UnknownLayerError(Exception):
    """A plugin or a changed copy of ML-Agents has made it, or a release before 0.25."""


def translate(modules: Modules) -> Tensors:
    """Of the modules that are there."""
    policy = modules["Policy"]
    networks = {"actor": _actor(policy)}
    if under(_HEADS, policy):  # shared_critic
        networks["critic"] = _value_head(policy)
    elif critic := modules.get("Optimizer:critic", modules.get("Optimizer:value_network")):
        networks["critic"] = _value_network(critic)
    if target := modules.get("Optimizer:target_network"):
        networks["target"] = _value_network(target)
    if twins := modules.get("Optimizer:q_network"):
        networks |= {q: _value_network(under(f"{q}_network.", twins)) for q in ("q1", "q2")}
    return {f"{part}.{name}": t for part, named in networks.items() for name, t in named.items()}


def signals_of(modules: Modules) -> tuple[str, ...]:
    """In the order that `translate` gives their rows."""
    critic = modules.get("Optimizer:critic", modules.get("Optimizer:value_network", {}))
    return tuple(_layers(under(_HEADS, critic)))


def normalizers_of(body: Tensors) -> dict[int, Tensor]:
    """By sensor position, in the form of `Moments.state`."""
    states, plain = {}, _without_repeats(body)
    for name in plain:
        if found := re.fullmatch(r"(processors\.(\d+)\.normalizer\.)running_mean", name):
            own = under(found[1], plain)
            # Despite its name, running_variance is the sum of squared deviations.
            parts = [
                own[key] for key in ("normalization_steps", "running_mean", "running_variance")
            ]
            states[int(found[2])] = torch.cat([part.double().flatten() for part in parts])
    return states


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _actor(policy: Tensors) -> Tensors:
    for name in policy:
        if "." in name and not name.startswith(("network_body.", "action_model.", _HEADS)):
            raise UnknownLayerError(name)
    gaussian = under("action_model._continuous_distribution.", policy)
    branches = under("action_model._discrete_distribution.branches.", policy)
    layers = [name for name in ("mu", "log_sigma") if f"{name}.weight" in gaussian]
    head = _stacked(gaussian | branches, [*layers, *sorted(_layers(branches), key=int)])
    log_sigma = gaussian.get("log_sigma", torch.zeros(0)).flatten()
    return {"log_sigma": log_sigma, **_body(under("network_body.", policy)), **head}


def _value_network(module: Tensors) -> Tensors:
    return _body(under("network_body.", module)) | _value_head(module)


def _value_head(module: Tensors) -> Tensors:
    heads = under(_HEADS, module)
    return _stacked(heads, _layers(heads))


def _layers(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]


def _stacked(tensors: Tensors, layers: list[str]) -> Tensors:
    return {
        f"head.{kind}": torch.cat([tensors[f"{layer}.{kind}"] for layer in layers])
        for kind in ("weight", "bias")
    }


def _without_repeats(body: Tensors) -> Tensors:
    """Each sensor's encoder is listed twice, or in 0.25 only under its shorter name."""
    return {name.removeprefix("observation_encoder."): tensor for name, tensor in body.items()}


def _body(body: Tensors) -> Tensors:
    body = {name: t for name, t in _without_repeats(body).items() if ".normalizer." not in name}
    buffers = sorted({int(name.split(".")[1]) for name in body if ".self_ent_encoder." in name})
    return {f"body.{_body_name(name, body, buffers)}": tensor for name, tensor in body.items()}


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
        case ["rsa", part] if part in _ATTENTION:
            return f"attention.{_ATTENTION[part]}.{kind}"
        case ["_body_endoder", "layers", _, "hypernet", place] if place in _HYPER:
            return f"hyper.{_HYPER[place]}.{kind}"
        case ["_body_endoder", "layers", _] if ".".join([*layer, "weight"]) not in body:
            return f"hyper.{kind}"
        case ["_body_endoder" | "linear_encoder", "seq_layers" | "layers", place]:
            return f"layers.{int(place) // 2}.{kind}"  # an activation follows each
        case ["lstm", "lstm"] if kind.endswith("_l0"):
            return f"lstm.{kind.removesuffix('_l0')}"
    raise UnknownLayerError(name)
