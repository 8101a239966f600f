"""A message to the game."""

from tiltyard.unity.side_channels import OutgoingMessage

__all__ = ["OutgoingMessage"]
