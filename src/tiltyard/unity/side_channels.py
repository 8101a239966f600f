"""Side channels: the base of a user's own, those of Unity's package, and their frames.

The names are those of `mlagents_envs`, so a channel written for it needs only new imports.
"""

import struct
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar
from uuid import UUID

from tiltyard.errors import GameError, SettingsError
from tiltyard.settings.game import EngineSettings
from tiltyard.settings.parameters import (
    ConstantSampler,
    GaussianSampler,
    ParameterValue,
    RawFile,
    Sampler,
    SamplerType,
    UniformSampler,
    make_sampler,
    samplers_among,
)
from tiltyard.specs import Aggregation, GameStatistic

ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
_FLOAT_PROPERTIES = UUID("60ccf7d0-4f7e-11ea-b238-784f4387d1f7")

_STATISTICS_ADDRESS = STATISTICS.bytes_le  # a UUID as frames hold it
_FRAME_HEAD = struct.Struct("<16sI")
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


class SideChannelManager:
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


class EngineConfigurationChannel(SideChannel):
    """Changes the engine's settings while the game runs."""

    def __init__(self) -> None:
        super().__init__(ENGINE)

    def set_configuration_parameters(
        self,
        width: int | None = None,
        height: int | None = None,
        quality_level: int | None = None,
        time_scale: float | None = None,
        target_frame_rate: int | None = None,
        capture_frame_rate: int | None = None,
    ) -> None:
        """What is left out stays as it is."""
        if (width is None) != (height is None):
            raise SettingsError(
                f"Unity sets the window's size as a whole, but width is {width} and height is "
                f"{height}. Give both."
            )
        values = width, height, quality_level, time_scale, target_frame_rate, capture_frame_rate
        try:
            self.message_queue += engine_messages(*values)
        except (struct.error, OverflowError):
            raise SettingsError(
                f"Unity cannot take the engine settings {values}. Give a number for time_scale, "
                "and 32-bit whole numbers for the others."
            ) from None

    def on_message_received(self, msg: IncomingMessage) -> None:
        """Unity sends nothing on this channel."""


class EnvironmentParametersChannel(SideChannel):
    """Sets what the game reads from `Academy.Instance.EnvironmentParameters`."""

    def __init__(self) -> None:
        super().__init__(PARAMETERS)
        self._samplers: dict[str, Sampler] = {}

    def set_float_parameter(self, key: str, value: float) -> None:
        self._set(key, make_sampler(key, SamplerType.CONSTANT, value=float(value)))

    def set_uniform_sampler_parameters(
        self, key: str, min_value: float, max_value: float, seed: int
    ) -> None:
        bounds = {"min_value": float(min_value), "max_value": float(max_value)}
        self._set(key, make_sampler(key, SamplerType.UNIFORM, seed=int(seed), **bounds))

    def set_gaussian_sampler_parameters(
        self, key: str, mean: float, st_dev: float, seed: int
    ) -> None:
        shape = {"mean": float(mean), "st_dev": float(st_dev)}
        self._set(key, make_sampler(key, SamplerType.GAUSSIAN, seed=int(seed), **shape))

    def set_multirangeuniform_sampler_parameters(
        self, key: str, intervals: Sequence[tuple[float, float]], seed: int
    ) -> None:
        pairs = [(float(low), float(high)) for low, high in intervals]
        self._set(key, make_sampler(key, SamplerType.MULTI_RANGE, seed=int(seed), intervals=pairs))

    def on_message_received(self, msg: IncomingMessage) -> None:
        """Unity sends nothing on this channel."""

    def _set(self, key: str, sampler: Sampler) -> None:
        self.message_queue.append(parameter_message(key, sampler))
        self._samplers[key] = sampler

    def _take_samplers(self) -> dict[str, Sampler]:
        """In place of the messages, for a game that is not Unity's."""
        self.message_queue.clear()
        samplers, self._samplers = self._samplers, {}
        return samplers


class FloatPropertiesChannel(SideChannel):
    """Named numbers that both sides may set and read."""

    def __init__(self, channel_id: UUID | str | None = None) -> None:
        super().__init__(channel_id or _FLOAT_PROPERTIES)
        self._properties: dict[str, float] = {}

    def set_property(self, key: str, value: float) -> None:
        message = OutgoingMessage()
        message.write_string(key)
        message.write_float32(value)
        self.queue_message_to_send(message)
        self._properties[key] = value

    def get_property(self, key: str) -> float | None:
        return self._properties.get(key)

    def list_properties(self) -> list[str]:
        return list(self._properties)

    def get_property_dict_copy(self) -> dict[str, float]:
        return dict(self._properties)

    def on_message_received(self, msg: IncomingMessage) -> None:
        key = msg.read_string()
        self._properties[key] = msg.read_float32()


class RawBytesChannel(SideChannel):
    def __init__(self, channel_id: UUID | str) -> None:
        super().__init__(channel_id)
        self._received: list[bytes] = []

    def send_raw_data(self, data: bytes | bytearray) -> None:
        self.message_queue.append(bytes(data))

    def get_and_clear_received_messages(self) -> list[bytes]:
        received, self._received = self._received, []
        return received

    def on_message_received(self, msg: IncomingMessage) -> None:
        self._received.append(msg.get_raw_bytes())


class StatsSideChannel(SideChannel):
    """Gathers what the game gives to `Academy.Instance.StatsRecorder`."""

    def __init__(self) -> None:
        super().__init__(STATISTICS)
        self.stats: dict[str, list[tuple[float, Aggregation]]] = defaultdict(list)

    def get_and_reset_stats(self) -> dict[str, list[tuple[float, Aggregation]]]:
        statistics, self.stats = self.stats, defaultdict(list)
        return statistics

    def on_message_received(self, msg: IncomingMessage) -> None:
        tag, value, aggregation = read_statistic(msg.get_raw_bytes())
        self.stats[tag].append((value, aggregation))


def engine_frames(engine: EngineSettings) -> bytes:
    messages = engine_messages(
        engine.width,
        engine.height,
        engine.quality_level,
        engine.time_scale,
        engine.target_frame_rate,
        engine.capture_frame_rate,
    )
    return b"".join(frame(ENGINE.bytes_le, message) for message in messages)


def engine_messages(
    width: int | None,
    height: int | None,
    quality_level: int | None,
    time_scale: float | None,
    target_frame_rate: int | None,
    capture_frame_rate: int | None,
) -> list[bytes]:
    """One for each setting that is given. It starts with the setting's place in this list."""
    settings: tuple[tuple[str, list[float | None]], ...] = (
        ("<iii", [width, height]),
        ("<ii", [quality_level]),
        ("<if", [time_scale]),
        ("<ii", [target_frame_rate]),
        ("<ii", [capture_frame_rate]),
    )
    return [
        struct.pack(layout, kind, *values)
        for kind, (layout, values) in enumerate(settings)
        if None not in values
    ]


def parameter_frames(parameters: Mapping[str, ParameterValue], env_id: int) -> bytes:
    return b"".join(
        frame(PARAMETERS.bytes_le, parameter_message(name, sampler, env_id))
        for name, sampler in samplers_among(parameters).items()
    )


def file_frames(parameters: Mapping[str, ParameterValue]) -> dict[str, bytes]:
    return {
        name: frame(value.channel.bytes_le, value.content)
        for name, value in parameters.items()
        if isinstance(value, RawFile)
    }


def parameter_message(name: str, sampler: Sampler, env_id: int = 0) -> bytes:
    """The sampler's seed is raised by `env_id`, or all players would draw the same values."""
    if not name.isascii():
        raise SettingsError(
            f"Unity reads the names of environment parameters as ASCII, so it would never "
            f"find {name!r}. Rename it in the config and in the game."
        )
    try:
        value = _sampler(sampler, (sampler.seed + env_id) % 2**31)
    except OverflowError:
        raise SettingsError(
            f"The environment parameter {name!r} ({sampler}) does not fit Unity's 32-bit "
            "floats. Keep its numbers within 3.4e38."
        ) from None
    return struct.pack("<i", len(name)) + name.encode() + value


def _sampler(sampler: Sampler, seed: int) -> bytes:
    if isinstance(sampler, ConstantSampler):
        return struct.pack("<if", 0, sampler.value)
    if isinstance(sampler, UniformSampler):
        return struct.pack("<iiiff", 1, seed, 0, sampler.min_value, sampler.max_value)
    if isinstance(sampler, GaussianSampler):
        return struct.pack("<iiiff", 1, seed, 1, sampler.mean, sampler.st_dev)
    bounds = [bound for interval in sampler.intervals for bound in interval]
    return struct.pack(f"<iiii{len(bounds)}f", 1, seed, 2, len(bounds), *bounds)


def frame(address: bytes, message: bytes) -> bytes:
    return _FRAME_HEAD.pack(address, len(message)) + message


def split_frames(frames: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each frame's address and message."""
    end = 0
    while end < len(frames):
        start = end + _FRAME_HEAD.size
        if start > len(frames):
            raise _cut_short(len(frames), start)
        address, length = _FRAME_HEAD.unpack_from(frames, end)
        end = start + length
        if end > len(frames):
            raise _cut_short(len(frames), end)
        yield address, frames[start:end]


def _cut_short(length: int, needed: int) -> GameError:
    return GameError(
        f"The game's side-channel data has {length} bytes, but its frames need {needed}. "
        "Check any code in the game that writes side-channel messages."
    )


def read_statistics(frames: bytes) -> list[GameStatistic]:
    """Frames of other channels are skipped: games send their own."""
    return [
        read_statistic(message)
        for address, message in split_frames(frames)
        if address == _STATISTICS_ADDRESS
    ]


def read_statistic(payload: bytes) -> GameStatistic:
    end = 4 + int.from_bytes(payload[:4], "little")
    try:
        value, aggregation = struct.unpack_from("<fi", payload, end)
        tag = payload[4:end].decode(errors="replace")
        return GameStatistic(tag, value, Aggregation(aggregation))
    except (struct.error, ValueError):
        raise GameError(
            f"The game sent a statistic that cannot be read: {payload[:60]!r}. Send statistics "
            "with Academy.Instance.StatsRecorder, and give your own side channels other ids."
        ) from None
