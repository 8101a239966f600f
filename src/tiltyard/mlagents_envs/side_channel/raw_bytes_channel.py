"""The channel for plain bytes."""

from tiltyard.unity.side_channels import RawBytesChannel

__all__ = ["RawBytesChannel"]
