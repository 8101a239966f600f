"""The frames of side channels, and the messages of the three that training itself uses."""

import struct
from collections.abc import Iterator, Mapping
from uuid import UUID

from tiltyard.errors import GameError, SettingsError
from tiltyard.settings.game import EngineSettings
from tiltyard.settings.parameters import (
    ConstantSampler,
    GaussianSampler,
    ParameterValue,
    RawFile,
    Sampler,
    UniformSampler,
    samplers_among,
)
from tiltyard.steps import Aggregation, GameStatistic

ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400")
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")

_STATISTICS_ADDRESS = STATISTICS.bytes_le  # a UUID as frames hold it
_FRAME_HEAD = struct.Struct("<16sI")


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


def read_statistics(frames: bytes) -> list[GameStatistic]:
    """Frames of other channels are skipped: games send their own."""
    return [
        read_statistic(message)
        for address, message in split_frames(frames)
        if address == _STATISTICS_ADDRESS
    ]


def _cut_short(length: int, needed: int) -> GameError:
    return GameError(
        f"The game's side-channel data has {length} bytes, but its frames need {needed}. "
        "Check any code in the game that writes side-channel messages."
    )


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
