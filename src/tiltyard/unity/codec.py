"""A game's records as arrays, and actions as its reply.

`Codec` serves one game. It has a `BehaviorReader` for each behaviour, which has a `SensorReader`
for each sensor.
"""

import math
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tiltyard.errors import GameError
from tiltyard.settings.game import ImageOrder
from tiltyard.specs import (
    Actions,
    ActionSpec,
    Array,
    BehaviorKey,
    BehaviorSpec,
    GameStatistic,
    ObservationSpec,
    Step,
)
from tiltyard.unity import messages
from tiltyard.unity.messages import (
    COMPRESSION_NONE,
    COMPRESSION_PNG,
    GOAL_SIGNAL,
    SPACE_CONTINUOUS,
    GameVersions,
    Message,
    unpack_shape,
)
from tiltyard.unity.side_channels import read_statistics

MAX_ACTION_WIDTH = 2**16  # continuous actions plus the choices of all branches
MAX_SENSORS = 1024
MAX_NAME_LENGTH = 1000  # of a behaviour or a sensor
MAX_BEHAVIORS = 1024  # each team counts
MAX_AGENTS = 2**20  # of one behaviour in one message
MAX_DECODED_BYTES = 2**31  # of one message, since a PNG can inflate a thousandfold
MAX_OBSERVATION_VALUES = 2**26  # a 4096 x 4096 image with four channels
MAX_PNG_CHANNELS = 2**16
MAX_PLANES_PER_CHANNEL = 16  # in a channel mapping; Unity's own sensors have up to 3
BLANK_MESSAGES_BEFORE_WARNING = 50
BLANK_CAMERA_CURE = (
    "Cameras do not render with --no-graphics: leave it out, and on a server without a display "
    "add --xvfb. Otherwise check the sensor's Camera, and that camera's Culling Mask."
)

_DECLARES_CHANNELS_LAST = {(1, 2, 2): False, (2, 2, 1): True}  # by dimension properties
_VARIABLE_SIZE = 4
_STACK_PREFIX = "StackingSensor_size"
_scalars = attrgetter("id", "reward", "group_id", "group_reward", "forbidden", "observations")

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEAD = struct.Struct(">I4s")
_IMAGE_HEAD = struct.Struct(">IIBBxxB")
_COLORS = {0: 1, 2: 3, 4: 2, 6: 4}  # by PNG colour type: grey or RGB, without alpha and with it


class ObservationError(GameError):
    """An observation does not fit its sensor."""


class Codec:
    """Remembers the behaviours, since a game describes each only once."""

    def __init__(
        self,
        versions: GameVersions,
        image_order: ImageOrder,
        warn: Callable[[str], None],
        any_index: bool = False,  # discrete actions may lie outside their branches
    ) -> None:
        self._versions, self._image_order, self._warn = versions, image_order, warn
        self._any_index = any_index
        self._action_specs: dict[str, ActionSpec] = {}
        self._readers: dict[str, BehaviorReader] = {}
        self._writers: dict[BehaviorKey, messages.ActionWriter] = {}

    def read(self, output: Message) -> tuple[dict[BehaviorKey, Step], list[GameStatistic]]:
        if output.HasField("introduction"):
            self._learn_actions(output.introduction.brains)
        steps = {}
        records = output.records
        room = MAX_DECODED_BYTES
        for entry in records.behaviors:
            agents = entry.agents.records
            if count := len(agents):
                reader = self._readers.get(entry.name) or self._meet(entry.name, agents[0])
                if reader.key in steps:
                    raise GameError(
                        f"The game listed behaviour {reader.key.name!r}, team {reader.key.team}, "
                        "twice in one message. Rename one of them."
                    )
                room -= count * reader.row_bytes
                if room < 0 or count > MAX_AGENTS:
                    raise _too_large(reader, count)
                steps[reader.key] = reader.read(agents[:])
        return steps, read_statistics(records.side_channel)

    def write(self, actions: Mapping[BehaviorKey, Actions], side_channel: bytes) -> bytes:
        writers = self._writers
        return messages.step([writers[key].write(actions[key]) for key in actions], side_channel)

    def _learn_actions(self, brains: Iterable[Message]) -> None:
        for brain in brains:
            self._action_specs[brain.name] = action_spec(brain)
            if len(self._action_specs) > MAX_BEHAVIORS:
                raise GameError(
                    f"With {behavior_key(brain.name).name!r}, the game has more than "
                    f"{MAX_BEHAVIORS:,} behaviours and teams. Give agents that do the same job "
                    "one Behavior Name and Team Id."
                )

    def _meet(self, wire_name: str, first: Message) -> "BehaviorReader":
        key = behavior_key(wire_name)
        actions = self._action_specs.get(wire_name)
        if actions is None:
            raise GameError(
                f"The game sent agents of behaviour {key.name!r} without describing its actions. "
                "Build it with an unmodified ML-Agents package."
            )
        reader = BehaviorReader(key, actions, first, self._versions, self._image_order, self._warn)
        self._readers[wire_name] = reader
        self._writers[key] = messages.ActionWriter(
            wire_name,
            actions,
            as_floats=self._versions.reads_actions_as_floats,
            any_index=self._any_index,
        )
        return reader


def _too_large(reader: "BehaviorReader", count: int) -> GameError:
    return GameError(
        f"One step of behaviour {reader.key.name!r} takes {count:,} agents x {reader.row_bytes:,} "
        f"bytes. The limits are {MAX_AGENTS:,} agents, and {MAX_DECODED_BYTES:,} bytes for all "
        "behaviours together. Use fewer agents in each player, or smaller sensors."
    )


def behavior_key(wire_name: str) -> BehaviorKey:
    _require_short(wire_name, "behaviour")
    match = re.fullmatch(r"(.*)\?team=(-?[0-9]{1,10})", wire_name, re.DOTALL)
    return BehaviorKey(match[1], int(match[2])) if match else BehaviorKey(wire_name)


def action_spec(brain: Message) -> ActionSpec:
    continuous, branches = brain.actions.continuous, tuple(brain.actions.branches)
    if not continuous and not branches:  # before communicator 1.3
        if brain.old_action_space == SPACE_CONTINUOUS:
            continuous = next(iter(brain.old_action_sizes), 0)
        else:
            branches = tuple(brain.old_action_sizes)
    spec = ActionSpec(continuous, branches)
    if (
        continuous < 0
        or min(branches, default=1) < 1
        or continuous + spec.choices > MAX_ACTION_WIDTH
    ):
        raise GameError(
            f"Behaviour {behavior_key(brain.name).name!r} has {continuous} continuous actions and "
            f"the discrete branches {list(branches[:20])}. In its Behavior Parameters, give each "
            f"branch a size of 1 or more, and keep the total within {MAX_ACTION_WIDTH:,}."
        )
    return spec


def require_few_sensors(agent: Message, owner: str) -> None:
    if len(agent.observations) > MAX_SENSORS:
        raise GameError(
            f"An agent of {owner} has {len(agent.observations):,} sensors, above the limit of "
            f"{MAX_SENSORS:,}. Merge some of them."
        )
    for observation in agent.observations:
        _require_short(observation.name, "sensor")


def _require_short(name: str, owner: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise GameError(
            f"The name of the {owner} {name[:40]!r}... has {len(name):,} characters, above the "
            f"limit of {MAX_NAME_LENGTH:,}. Shorten it."
        )


class ImageLayout(NamedTuple):
    """Where a sensor puts an image's channels. Some packages declare one and write the other."""

    declared_last: bool
    written_last: bool  # of uncompressed floats


def declares_channels_last(observation: Message) -> bool | None:
    """None if the observation itself does not say."""
    return _DECLARES_CHANNELS_LAST.get(tuple(observation.dimension_properties))


def live_layout(first: Message, versions: GameVersions, image_order: ImageOrder) -> ImageLayout:
    declared_last = declares_channels_last(first)
    if declared_last is None:
        declared_last = versions.declares_channels_last
    if image_order is ImageOrder.AUTO:
        return ImageLayout(declared_last, declared_last or versions.writes_channels_last)
    return ImageLayout(declared_last, image_order is ImageOrder.HWC)


class BehaviorReader:
    """Takes the sensors from the first record, and holds every later one to them."""

    def __init__(
        self,
        key: BehaviorKey,
        actions: ActionSpec,
        first: Message,
        versions: GameVersions,
        image_order: ImageOrder,
        warn: Callable[[str], None],
    ) -> None:
        self.key = key
        require_few_sensors(first, f"behaviour {key.name!r}")
        self._sensors = [
            SensorReader(
                observation,
                f"behaviour {key.name!r}, sensor {observation.name or index!r}",
                live_layout(observation, versions, image_order),
                warn,
                versions.runs_barracuda,
            )
            for index, observation in enumerate(first.observations)
        ]
        self.spec = BehaviorSpec(tuple(sensor.spec for sensor in self._sensors), actions)
        self._choices = actions.choices
        self.row_bytes = self._choices + sum(sensor.row_bytes for sensor in self._sensors)

    def read(self, records: Sequence[Message]) -> Step:
        endings = [record for record in records if record.done]
        if endings:
            records = endings + [record for record in records if not record.done]
        ids, rewards, group_ids, group_rewards, masks, observations = zip(
            *map(_scalars, records), strict=True
        )
        return Step(
            self.spec,
            len(endings),
            np.array(ids, np.int32),
            self._observations(observations),
            np.array(rewards, np.float32),
            np.array([record.interrupted for record in endings], np.bool_),
            self._allowed(masks[len(endings) :]),
            np.array(group_ids, np.int32),
            np.array(group_rewards, np.float32),
        )

    def _observations(self, by_agent: Sequence[Sequence[Message]]) -> tuple[Array, ...]:
        count = len(self._sensors)
        for observations in by_agent:
            if len(observations) != count:
                raise ObservationError(
                    f"An agent of behaviour {self.key.name!r} sent {len(observations)} sensors, "
                    f"{[one.name[:80] for one in observations[:20]]}, but the first "
                    f"sent {count}, {[sensor.spec.name for sensor in self._sensors[:20]]}. "
                    "Give all agents with one Behavior Name the same sensors."
                )
        return tuple(
            sensor.read([observations[index] for observations in by_agent])
            for index, sensor in enumerate(self._sensors)
        )

    def _allowed(self, masks: Sequence[bytes]) -> Array:
        """Unity marks what is forbidden. A mask that is absent, or of another length, is open."""
        choices = self._choices
        if not choices:
            return np.empty((len(masks), 0), np.bool_)
        open_mask = bytes(choices)
        forbidden = b"".join([mask if len(mask) == choices else open_mask for mask in masks])
        allowed: Array = np.ndarray((len(masks), choices), np.uint8, forbidden) == 0
        return allowed


class SensorReader:
    """Takes its spec from the first observation, and holds every later one to it."""

    def __init__(
        self,
        first: Message,
        label: str,  # names the behaviour and the sensor
        layout: ImageLayout,
        warn: Callable[[str], None] | None,  # about blank frames
        runs_barracuda: bool = False,
    ) -> None:
        self._label, self._warn = label, warn
        self._packed_shape: bytes = first.shape
        shape = unpack_shape(first.shape)
        properties = tuple(first.dimension_properties)
        self._require_supported(shape, properties, first.compression)

        self._channels_last = len(shape) == 3 and layout.written_last
        if len(shape) == 3 and layout.declared_last:
            shape = (shape[2], shape[0], shape[1])
        self.spec = ObservationSpec(
            first.name,
            shape,
            is_goal=first.observation_type == GOAL_SIGNAL,
            is_uint8=first.compression == COMPRESSION_PNG,
            is_transposed_in_unity=runs_barracuda and len(shape) == 2,
        )
        self.row_bytes = math.prod(shape) * self.spec.dtype.itemsize
        self._mapping = tuple(first.channel_mapping)
        self._sources = self._planes_by_channel() if self.spec.is_uint8 else []
        # An empty grid is normal. A camera is watched until it shows something.
        self._blank_messages_left = BLANK_MESSAGES_BEFORE_WARNING if self.spec.is_camera else 0

    def read(self, observations: Sequence[Message]) -> Array:
        packed_shape = self._packed_shape
        for observation in observations:
            if observation.shape != packed_shape:
                raise ObservationError(
                    f"In {self._label}, the shape changed from {unpack_shape(packed_shape)} to "
                    f"{unpack_shape(observation.shape)[:8]}. Give all agents with one Behavior "
                    "Name the same sensors, and do not resize them while the game runs."
                )
        rows = self._decode(observations) if self._sources else self._floats(observations)
        if self._blank_messages_left:
            self._watch_for_blank_frames(rows)
        return rows

    def _floats(self, observations: Sequence[Message]) -> Array:
        data = [observation.floats.data for observation in observations]
        row_bytes = self.row_bytes
        for row in data:
            if len(row) != row_bytes:
                raise ObservationError(
                    f"In {self._label}, an agent sent {len(row) // 4} numbers for the shape "
                    f"{self.spec.shape}. Give all agents with one Behavior Name the same sensors, "
                    "with the same compression."
                )
        if self._channels_last:
            channels, height, width = self.spec.shape
            images = np.ndarray((len(data), height, width, channels), np.float32, b"".join(data))
            return np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        return np.ndarray((len(data), *self.spec.shape), np.float32, b"".join(data))

    def _decode(self, observations: Sequence[Message]) -> Array:
        channels, height, width = self.spec.shape
        images = np.empty((len(observations), channels, height, width), np.uint8)
        for image, observation in zip(images, observations, strict=True):
            try:
                most_planes = len(self._mapping) or 4 * channels
                planes = decode_planes(observation.png, height, width, most_planes)
                needed = len(self._mapping) or channels
                if self.spec.name.startswith(_STACK_PREFIX) and len(planes) < needed:
                    # Before package 4.1, each frame from before the episode's start is one black
                    # file, however many a frame takes. Those frames come first.
                    planes[:0] = [] if np.any(planes[:3]) else planes[:1] * (needed - len(planes))
                if len(planes) < needed:
                    raise PngError(f"it holds {len(planes)} colour planes instead of {needed}")
            except PngError as problem:
                raise ObservationError(
                    f"In {self._label}, an agent sent a damaged PNG: {problem}. Mend the sensor, "
                    "or set its compression to None for all agents of the behaviour."
                ) from None
            for channel, sources in enumerate(self._sources):
                image[channel] = _mean([planes[i] for i in sources if i < len(planes)])
        return images

    def _planes_by_channel(self) -> list[list[int]]:
        """Each channel is the mean of the colour planes that are listed for it."""
        self._require_few_planes()
        channels = self.spec.shape[0]
        if not self._mapping:
            # A grid with one channel fills only red, and Unity's inference does not divide it by 3.
            is_gray = channels == 1 and self.spec.is_camera
            return [[0, 1, 2]] if is_gray else [[channel] for channel in range(channels)]
        if set(self._mapping) - {-1} != set(range(channels)):
            raise GameError(
                f"In {self._label}, the channel mapping {list(self._mapping[:48])} does not fill "
                f"the {channels} channels of its shape. Mend the sensor's CompressionSpec."
            )
        sources: list[list[int]] = [[] for _ in range(channels)]
        for plane, channel in enumerate(self._mapping):
            if channel >= 0:
                sources[channel].append(plane)
        return sources

    def _require_few_planes(self) -> None:
        """A plane is inflated even if the mapping drops it, so the shape alone is no bound."""
        channels, height, width = self.spec.shape
        if channels > MAX_PNG_CHANNELS:
            raise GameError(
                f"In {self._label}, a PNG is to fill {channels:,} channels, above the limit of "
                f"{MAX_PNG_CHANNELS:,}. Make the sensor smaller."
            )
        most = min(
            MAX_PLANES_PER_CHANNEL * channels, 4 * MAX_OBSERVATION_VALUES // (height * width)
        )
        if len(self._mapping) > most:
            raise GameError(
                f"In {self._label}, the channel mapping has {len(self._mapping):,} colour planes, "
                f"above the limit of {most:,} for the shape {self.spec.shape}. Mend the sensor's "
                "CompressionSpec."
            )

    def _watch_for_blank_frames(self, images: Array) -> None:
        if (images != images[:1, :, :1, :1]).any():
            self._blank_messages_left = 0
            return
        self._blank_messages_left -= 1
        if not self._blank_messages_left and self._warn:
            self._warn(
                f"In {self._label}, every frame so far is blank, so the agents see nothing. "
                + BLANK_CAMERA_CURE
            )

    def _require_supported(
        self, shape: tuple[int, ...], properties: tuple[int, ...], compression: int
    ) -> None:
        is_buffer = len(shape) == 2 and properties[:1] == (_VARIABLE_SIZE,)
        is_vector = len(shape) == 1 and shape[0] >= 0
        if not is_vector and not ((is_buffer or len(shape) == 3) and min(shape) > 0):
            raise GameError(
                f"In {self._label}, the shape {shape[:8]} with dimension properties "
                f"{properties[:8]} is not a vector, a buffer or an image. Describe the sensor with "
                "ObservationSpec.Vector, VariableLength or Visual, and sizes above 0."
            )
        if math.prod(shape) > MAX_OBSERVATION_VALUES:
            raise GameError(
                f"In {self._label}, the shape {shape} holds more than "
                f"{MAX_OBSERVATION_VALUES:,} values. Make the sensor smaller."
            )
        if compression != COMPRESSION_NONE and (compression, len(shape)) != (COMPRESSION_PNG, 3):
            raise GameError(
                f"In {self._label}, compression type {compression} cannot be used with the shape "
                f"{shape}. Use None, or PNG for an image."
            )


def _mean(planes: list[Array]) -> Array:
    if len(planes) == 1:
        return planes[0]
    total = np.full(planes[0].shape, len(planes) // 2, np.uint32)  # so that the division rounds
    for plane in planes:
        total += plane
    return total // len(planes)


class PngError(ValueError):
    """Says what is wrong, as a clause. The caller knows the sensor and adds its name."""


def decode_planes(data: bytes, height: int, width: int, most_planes: int) -> list[Array]:
    """Every colour plane of every file, in order, each [height, width] uint8.

    The sizes are checked before anything is inflated, so a small file cannot take much memory.
    """
    planes: list[Array] = []
    position = 0
    while position < len(data) or not planes:
        head, pixels, position = _split_file(data, position)
        colors = _colors(head, height, width)
        if len(planes) + colors > most_planes:
            raise PngError(f"it holds more than {most_planes} colour planes")
        planes.extend(_inflate(pixels, colors, height, width))
    return planes


def _inflate(pixels: bytes, colors: int, height: int, width: int) -> Array:
    from tiltyard.kernels.png import unfilter  # numba loads slowly, and most games have no camera

    size, planes = height * (1 + width * colors), np.empty((colors, height, width), np.uint8)
    try:
        lines = zlib.decompressobj().decompress(pixels, size)
    except zlib.error:
        lines = b""
    if len(lines) < size or not unfilter(
        np.frombuffer(lines, np.uint8).reshape(height, -1), planes
    ):
        raise PngError("its pixels cannot be inflated")
    return planes


def image_size(data: bytes) -> tuple[int, int]:
    """The height and width of the first file."""
    columns, rows, *_ = _header_fields(_split_file(data, 0)[0])
    return rows, columns


def _split_file(data: bytes, position: int) -> tuple[bytes, bytes, int]:
    """The header and the compressed pixels of the file at `position`, and where it ends."""
    if not data.startswith(_SIGNATURE, position):
        raise PngError("the PNG signature is missing")
    position += len(_SIGNATURE)
    head, pixels = b"", []
    while position + 12 <= len(data):
        length, kind = _CHUNK_HEAD.unpack_from(data, position)
        start, end = position + 8, position + 8 + length
        if end + 4 > len(data):
            break
        if zlib.crc32(data[start - 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise PngError("a checksum is wrong")
        position = end + 4
        if kind == b"IDAT":
            pixels.append(data[start:end])
        elif kind == b"IHDR":
            head = data[start:end]
        elif kind == b"IEND":
            return head, b"".join(pixels), position
    raise PngError("it is cut short")


def _header_fields(head: bytes) -> tuple[int, ...]:
    if len(head) != _IMAGE_HEAD.size:
        raise PngError("its header is missing")
    return _IMAGE_HEAD.unpack(head)


def _colors(head: bytes, height: int, width: int) -> int:
    columns, rows, depth, color_type, interlaced = _header_fields(head)
    if (rows, columns) != (height, width):
        hint = " (a compressed grid sensor must be square)" if rows == width else ""
        raise PngError(
            f"it is {columns} pixels wide and {rows} high, but the sensor declares "
            f"{width} and {height}{hint}"
        )
    if depth != 8 or color_type not in _COLORS or interlaced:
        raise PngError("it is not 8-bit grey or colour, without a palette or interlacing")
    return _COLORS[color_type]
