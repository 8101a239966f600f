"""The base of a script's own channel, and its messages."""

from tiltyard.unity.side_channels import IncomingMessage, OutgoingMessage, SideChannel

__all__ = ["IncomingMessage", "OutgoingMessage", "SideChannel"]
