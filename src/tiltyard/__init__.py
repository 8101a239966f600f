"""A fast trainer for Unity ML-Agents games. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from tiltyard.version import __version__

if TYPE_CHECKING:
    from tiltyard.api import Result, Trainer, load_settings, train
    from tiltyard.errors import TiltyardError
    from tiltyard.evaluation.from_python import Evaluation, evaluate
    from tiltyard.evaluation.policy import Policy, load_policy
    from tiltyard.metrics.writers import Summary
    from tiltyard.unity.side_channels import (
        EngineConfigurationChannel,
        EnvironmentParametersChannel,
        FloatPropertiesChannel,
        IncomingMessage,
        OutgoingMessage,
        RawBytesChannel,
        SideChannel,
        StatsSideChannel,
    )
    from tiltyard.wrappers.environment import Environment
    from tiltyard.wrappers.gymnasium import gymnasium_env, gymnasium_vector_env
    from tiltyard.wrappers.pettingzoo import pettingzoo_env

__all__ = [
    "EngineConfigurationChannel",
    "Environment",
    "EnvironmentParametersChannel",
    "Evaluation",
    "FloatPropertiesChannel",
    "IncomingMessage",
    "OutgoingMessage",
    "Policy",
    "RawBytesChannel",
    "Result",
    "SideChannel",
    "StatsSideChannel",
    "Summary",
    "TiltyardError",
    "Trainer",
    "__version__",
    "evaluate",
    "gymnasium_env",
    "gymnasium_vector_env",
    "load_policy",
    "load_settings",
    "pettingzoo_env",
    "train",
]

# Each is imported on first use, so that a name costs only what it needs.
_HOMES = {
    "api": "Result Trainer load_settings train",
    "errors": "TiltyardError",
    "evaluation.from_python": "Evaluation evaluate",
    "evaluation.policy": "Policy load_policy",
    "metrics.writers": "Summary",
    "unity.side_channels": "IncomingMessage OutgoingMessage SideChannel EngineConfigurationChannel "
    "EnvironmentParametersChannel FloatPropertiesChannel RawBytesChannel StatsSideChannel",
    "wrappers.environment": "Environment",
    "wrappers.gymnasium": "gymnasium_env gymnasium_vector_env",
    "wrappers.pettingzoo": "pettingzoo_env",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
