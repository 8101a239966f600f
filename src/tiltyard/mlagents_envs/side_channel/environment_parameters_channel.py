"""The channel for environment parameters."""

from tiltyard.unity.side_channels import EnvironmentParametersChannel

__all__ = ["EnvironmentParametersChannel"]
