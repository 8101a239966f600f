"""Adam's moments, which mlagents-learn lists by the position of each parameter."""

from collections.abc import Mapping
from typing import Any

import torch

from tiltyard.checkpoints.ml_agents.layers import Tensors
from tiltyard.checkpoints.ml_agents.names import Modules, translate

# The modules that each optimiser steps, in order.
_STEPPED = {
    "Optimizer:policy_optimizer": ("Policy",),
    "Optimizer:adam": ("Policy", "Optimizer:critic"),
}
_VALUE_OPTIMIZER = "Optimizer:value_optimizer"


def adam_state(content: Mapping[str, Any], modules: Modules) -> Tensors:
    """In the form of `Model.optimizer_state`, or empty if the positions do not fit."""
    if "Optimizer:q_network" in modules:
        valued = ("Optimizer:q_network", "Optimizer:value_network")
    else:
        valued = ("Policy", "Optimizer:critic")
    means: dict[str, Tensors] = {}
    squares: dict[str, Tensors] = {}
    steps = 0.0
    try:
        for optimizer, stepped in {**_STEPPED, _VALUE_OPTIMIZER: valued}.items():
            if optimizer not in content:
                continue
            (group,), states = content[optimizer]["param_groups"], content[optimizer]["state"]
            for key, (module, name) in zip(
                group["params"], _parameters(modules, stepped), strict=True
            ):
                state, weight = states.get(key, {}), modules[module][name]
                steps = max(steps, float(state.get("step", 0)))
                for moments, kind in ((means, "exp_avg"), (squares, "exp_avg_sq")):
                    moment = state.get(kind, torch.zeros_like(weight))
                    if moment.shape != weight.shape or not moment.isfinite().all():
                        return {}
                    moments.setdefault(module, {})[name] = moment
        return {
            "steps": torch.tensor(steps),
            **{f"mean.{name}": moment for name, moment in translate(means).items()},
            **{f"square.{name}": moment for name, moment in translate(squares).items()},
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def _parameters(modules: Modules, stepped: tuple[str, ...]) -> list[tuple[str, str]]:
    """A state dictionary has them in order, among normalisers and repeats."""
    if any(name.startswith("value_heads.") for name in modules["Policy"]):
        stepped = ("Policy",)  # shared_critic
    return [
        (module, name)
        for module in stepped
        for name in modules[module]
        if ".normalizer." not in name and not _is_repeat(name, modules[module])
    ]


def _is_repeat(name: str, module: Tensors) -> bool:
    longer = name.replace(
        "network_body.processors.", "network_body.observation_encoder.processors."
    )
    return longer != name and longer in module
