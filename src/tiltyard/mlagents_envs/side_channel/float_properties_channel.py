"""The channel for named numbers."""

from tiltyard.unity.side_channels import FloatPropertiesChannel

__all__ = ["FloatPropertiesChannel"]
