"""Our side channels, under the module names of `mlagents_envs`."""

from tiltyard.unity.side_channels import IncomingMessage, OutgoingMessage, SideChannel

__all__ = ["IncomingMessage", "OutgoingMessage", "SideChannel"]
