"""A message from the game."""

from tiltyard.unity.side_channels import IncomingMessage

__all__ = ["IncomingMessage"]
