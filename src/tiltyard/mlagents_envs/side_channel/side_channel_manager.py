"""Carries channels' messages without a game, as a script's own tests do."""

from collections.abc import Sequence

from tiltyard.errors import TiltyardError
from tiltyard.mlagents_envs.exception import UnityEnvironmentException
from tiltyard.unity import side_channels as channels


class SideChannelManager:
    def __init__(self, side_channels: Sequence[channels.SideChannel] | None = None) -> None:
        try:
            self._manager = channels.SideChannelManager(side_channels or ())
        except TiltyardError as error:
            raise UnityEnvironmentException(str(error)) from None

    def generate_side_channel_messages(self) -> bytearray:
        return bytearray(self._manager.collect())

    def process_side_channel_message(self, data: bytes) -> None:
        try:
            self._manager.deliver(bytes(data))
        except TiltyardError as error:
            raise UnityEnvironmentException(str(error)) from None
