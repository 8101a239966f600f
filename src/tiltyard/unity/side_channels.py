"""Engine settings and environment parameters on their way out; statistics on their way in."""

import struct
from collections.abc import Mapping
from uuid import UUID

from tiltyard.errors import GameError, SettingsError
from tiltyard.settings.game import EngineSettings
from tiltyard.settings.parameters import ConstantSampler, GaussianSampler, Sampler, UniformSampler
from tiltyard.steps import Aggregation, GameStatistic

_ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
_PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
_STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le

_FRAME_HEAD = struct.Struct("<16sI")


def engine_frames(engine: EngineSettings) -> bytes:
    payloads = (
        struct.pack("<iii", 0, engine.width, engine.height),
        struct.pack("<ii", 1, engine.quality_level),
        struct.pack("<if", 2, engine.time_scale),
        struct.pack("<ii", 3, engine.target_frame_rate),
        struct.pack("<ii", 4, engine.capture_frame_rate),
    )
    return b"".join(_frame(_ENGINE, payload) for payload in payloads)


def parameter_frames(parameters: Mapping[str, Sampler], env_id: int) -> bytes:
    """Each sampler's seed is raised by `env_id`, or all players would draw the same values."""
    frames = []
    for name, sampler in parameters.items():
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
        frames.append(_frame(_PARAMETERS, struct.pack("<i", len(name)) + name.encode() + value))
    return b"".join(frames)


def _sampler(sampler: Sampler, seed: int) -> bytes:
    if isinstance(sampler, ConstantSampler):
        return struct.pack("<if", 0, sampler.value)
    if isinstance(sampler, UniformSampler):
        return struct.pack("<iiiff", 1, seed, 0, sampler.min_value, sampler.max_value)
    if isinstance(sampler, GaussianSampler):
        return struct.pack("<iiiff", 1, seed, 1, sampler.mean, sampler.st_dev)
    bounds = [bound for interval in sampler.intervals for bound in interval]
    return struct.pack(f"<iiii{len(bounds)}f", 1, seed, 2, len(bounds), *bounds)


def _frame(channel: bytes, payload: bytes) -> bytes:
    return _FRAME_HEAD.pack(channel, len(payload)) + payload


def read_statistics(frames: bytes) -> list[GameStatistic]:
    """Frames of other channels are skipped: games send their own."""
    statistics = []
    end = 0
    while end < len(frames):
        start = end + _FRAME_HEAD.size
        if start > len(frames):
            raise _cut_short(len(frames), start)
        channel, length = _FRAME_HEAD.unpack_from(frames, end)
        end = start + length
        if end > len(frames):
            raise _cut_short(len(frames), end)
        if channel == _STATISTICS:
            statistics.append(_statistic(frames[start:end]))
    return statistics


def _cut_short(length: int, needed: int) -> GameError:
    return GameError(
        f"The game's side-channel data has {length} bytes, but its frames need {needed}. "
        "Check any code in the game that writes side-channel messages."
    )


def _statistic(payload: bytes) -> GameStatistic:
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
