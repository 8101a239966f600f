"""Passes frames between one game and the user's channels."""

from collections.abc import Iterable

from tiltyard.errors import SettingsError
from tiltyard.unity.channels import IncomingMessage, SideChannel
from tiltyard.unity.side_channels import frame, split_frames


class Switchboard:
    """Asks nothing of a channel's class, so those built on `mlagents_envs` work as they are."""

    def __init__(self, channels: Iterable[SideChannel]) -> None:
        if not isinstance(channels, Iterable):
            raise SettingsError(f"Side channels must come in a list, but this is {channels!r}.")
        self._channels: dict[bytes, SideChannel] = {}
        for channel in channels:
            if not hasattr(channel, "message_queue"):
                raise SettingsError(
                    f"{channel!r} is not a side channel. Give an instance of a subclass of "
                    "SideChannel, whose __init__ calls super().__init__(channel_id)."
                )
            if channel.channel_id.bytes_le in self._channels:
                raise SettingsError(
                    f"Two side channels have the id {channel.channel_id}. Leave one out."
                )
            self._channels[channel.channel_id.bytes_le] = channel

    def collect(self) -> bytes:
        """Take all that the channels have queued, as frames."""
        frames = b""
        for address, channel in self._channels.items():
            while channel.message_queue:  # one by one, since another thread may be adding more
                frames += frame(address, channel.message_queue.pop(0))
        return frames

    def deliver(self, frames: bytes) -> None:
        if self._channels:
            for address, payload in split_frames(frames):
                if address in self._channels:
                    self._channels[address].on_message_received(IncomingMessage(payload))
