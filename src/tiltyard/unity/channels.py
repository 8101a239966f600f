"""The base of a side channel, and the reader and writer of its messages.

The names are those of `mlagents_envs`, so a channel written for it needs only new imports.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar
from uuid import UUID

from tiltyard.errors import GameError, SettingsError

_Value = TypeVar("_Value")


class OutgoingMessage:
    """Writes values as Unity's `IncomingMessage` reads them."""

    def __init__(self) -> None:
        self.buffer = bytearray()

    def write_bool(self, value: bool) -> None:
        self.buffer += struct.pack("<?", value)

    def write_int32(self, value: int) -> None:
        self.buffer += struct.pack("<i", value)

    def write_float32(self, value: float) -> None:
        self.buffer += struct.pack("<f", value)

    def write_float32_list(self, values: Sequence[float]) -> None:
        self.buffer += struct.pack(f"<i{len(values)}f", len(values), *values)

    def write_string(self, text: str) -> None:
        if not text.isascii():
            raise SettingsError(
                f"Unity reads strings as ASCII, so it would garble {text[:60]!r}. "
                "Send other text as raw bytes."
            )
        self.write_int32(len(text))
        self.buffer += text.encode()

    def set_raw_bytes(self, buffer: bytes | bytearray) -> None:
        """Replaces whatever has been written."""
        self.buffer = bytearray(buffer)


class IncomingMessage:
    """Reads what Unity's `OutgoingMessage` wrote. Past the end, each read gives its default."""

    def __init__(self, buffer: bytes, offset: int = 0) -> None:
        self.buffer, self.offset = buffer, offset

    def read_bool(self, default_value: bool = False) -> bool:
        return self._read("<?", default_value)

    def read_int32(self, default_value: int = 0) -> int:
        return self._read("<i", default_value)

    def read_float32(self, default_value: float = 0.0) -> float:
        return self._read("<f", default_value)

    def read_float32_list(self, default_value: list[float] | None = None) -> list[float]:
        if self._is_at_end():
            return default_value or []
        count = self.read_int32()
        return list(struct.unpack(f"<{count}f", self._take(4 * count)))

    def read_string(self, default_value: str = "") -> str:
        if self._is_at_end():
            return default_value
        return self._take(self.read_int32()).decode(errors="replace")

    def get_raw_bytes(self) -> bytes:
        """The whole message, however much has been read."""
        return bytes(self.buffer)

    def _is_at_end(self) -> bool:
        return self.offset >= len(self.buffer)

    def _read(self, layout: str, default: _Value) -> _Value:
        if self._is_at_end():
            return default
        value: _Value = struct.unpack(layout, self._take(struct.calcsize(layout)))[0]
        return value

    def _take(self, length: int) -> bytes:
        start, end = self.offset, self.offset + length
        if not start <= end <= len(self.buffer):
            raise GameError(
                f"A side-channel message of {len(self.buffer)} bytes has no {length} bytes to read "
                f"at offset {start}. Read its values in the order in which the game writes them."
            )
        self.offset = end
        return self.buffer[start:end]


class SideChannel(ABC):
    """Messages to and from the game's channel of the same id, beside the steps."""

    def __init__(self, channel_id: UUID | str) -> None:
        try:
            self._channel_id = UUID(str(channel_id))
        except ValueError:
            raise SettingsError(
                f"{channel_id!r} is not a UUID. Give the ChannelId of the game's side channel."
            ) from None
        self.message_queue: list[bytes] = []

    @property
    def channel_id(self) -> UUID:
        return self._channel_id

    def queue_message_to_send(self, msg: OutgoingMessage) -> None:
        """The message leaves with the next step or reset."""
        self.message_queue.append(bytes(msg.buffer))

    @abstractmethod
    def on_message_received(self, msg: IncomingMessage) -> None:
        """Called for each message from the game, before the step that it came with is seen."""


# From an environment's id to the channels of its player. It is called again for each new player.
ChannelFactory = Callable[[int], Sequence[SideChannel]]
