"""A fast trainer for Unity ML-Agents games. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from tiltyard.version import __version__

if TYPE_CHECKING:
    from tiltyard.api.result import Result
    from tiltyard.api.settings import load_settings
    from tiltyard.api.trainer import Trainer, train
    from tiltyard.errors import TiltyardError
    from tiltyard.judging.policy import Policy, load_policy
    from tiltyard.metrics.summary import Summary
    from tiltyard.unity.channels import IncomingMessage, OutgoingMessage, SideChannel
    from tiltyard.unity.standard_channels import (
        EngineConfigurationChannel,
        EnvironmentParametersChannel,
        FloatPropertiesChannel,
        RawBytesChannel,
        StatsSideChannel,
    )
    from tiltyard.wrappers.environment import Environment
    from tiltyard.wrappers.parallel import pettingzoo_env
    from tiltyard.wrappers.single import gymnasium_env
    from tiltyard.wrappers.vector import gymnasium_vector_env

__all__ = [
    "EngineConfigurationChannel",
    "Environment",
    "EnvironmentParametersChannel",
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
    "gymnasium_env",
    "gymnasium_vector_env",
    "load_policy",
    "load_settings",
    "pettingzoo_env",
    "train",
]

# Each is imported on first use, so that a name costs only what it needs.
_HOMES = {
    "api.result": "Result",
    "api.settings": "load_settings",
    "api.trainer": "Trainer train",
    "errors": "TiltyardError",
    "judging.policy": "Policy load_policy",
    "metrics.summary": "Summary",
    "unity.channels": "IncomingMessage OutgoingMessage SideChannel",
    "unity.standard_channels": "EngineConfigurationChannel EnvironmentParametersChannel "
    "FloatPropertiesChannel RawBytesChannel StatsSideChannel",
    "wrappers.environment": "Environment",
    "wrappers.parallel": "pettingzoo_env",
    "wrappers.single": "gymnasium_env",
    "wrappers.vector": "gymnasium_vector_env",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
