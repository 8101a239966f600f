"""Unity's protobuf messages: what we read, what we reply, and what a game's versions imply.

Packed lists are declared as bytes. The wire format is the same, and numpy can take them whole.
The descriptors are private, so `mlagents_envs` can be imported beside us.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tiltyard.errors import GameError
from tiltyard.specs import Actions, ActionSpec

COMMUNICATOR_VERSION = "1.5.0"
MAX_REPLY_BYTES = 4 * 2**20  # Unity's client hangs up on more
Message = Any  # the classes are made at run time, so their fields have no static types

STATUS_OK, STATUS_STOP = 200, 400
COMPRESSION_NONE = 0
COMPRESSION_PNG = 1
GOAL_SIGNAL = 1
SPACE_CONTINUOUS = 1

_SCHEMA = {
    "Request": {1: "Header header", 2: "Output output"},
    "Header": {1: "int32 status"},
    "Output": {1: "Records records", 2: "Introduction introduction"},
    "Introduction": {
        2: "string communication_version",
        5: "Brain[] brains",
        7: "string package_version",
    },
    "Brain": {
        3: "int32[] old_action_sizes",
        6: "int32 old_action_space",
        7: "string name",
        9: "ActionSpec actions",
    },
    "ActionSpec": {1: "int32 continuous", 3: "int32[] branches"},
    "Records": {2: "BehaviorEntry[] behaviors", 3: "bytes side_channel"},
    "BehaviorEntry": {1: "string name", 2: "AgentList agents"},
    "AgentList": {1: "Agent[] records"},
    "Agent": {
        7: "float reward",
        8: "bool done",
        9: "bool interrupted",
        10: "int32 id",
        11: "bytes forbidden",
        13: "Observation[] observations",
        14: "int32 group_id",
        15: "float group_reward",
    },
    "Observation": {
        1: "bytes shape",
        2: "int32 compression",
        3: "bytes png",
        4: "Floats floats",
        5: "int32[] channel_mapping",
        6: "int32[] dimension_properties",
        7: "int32 observation_type",
        8: "string name",
    },
    "Floats": {1: "bytes data"},
    "Integers": {1: "int32[] values"},
    "DemoHeader": {1: "int32 version", 2: "bytes name", 3: "int32 records"},
    "DemoRecord": {1: "Agent agent", 2: "Action action"},
    "Action": {1: "float[] old_values", 6: "float[] continuous", 7: "int32[] discrete"},
    "EarlyDemoRecord": {4: "bytes action", 10: "int32 id"},
    # What the benchmark's player reads from a trainer.
    "Reply": {1: "Header header", 3: "Input input"},
    "Input": {1: "Command command", 2: "Welcome welcome"},
    "Welcome": {1: "int32 seed"},
    "Command": {1: "ActionEntry[] behaviors", 4: "int32 command"},
    "ActionEntry": {1: "string name", 2: "ActionList agents"},
    "ActionList": {1: "PackedAction[] actions"},
    "PackedAction": {6: "bytes continuous", 7: "int32[] discrete"},
}


def _message_classes() -> dict[str, Any]:
    field_types = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", package="unity", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            written_type, name = declaration.split()
            kind = written_type.removesuffix("[]")
            member = message.field.add(name=name, number=number)
            is_list = kind != written_type
            member.label = field_types.LABEL_REPEATED if is_list else field_types.LABEL_OPTIONAL
            if kind in _SCHEMA:
                member.type, member.type_name = field_types.TYPE_MESSAGE, f".unity.{kind}"
            else:
                member.type = getattr(field_types, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"unity.{name}"))
        for name in _SCHEMA
    }


_CLASSES = _message_classes()


def parse(kind: str, data: bytes) -> Message | None:
    """None if the bytes are not a message of that kind."""
    try:
        return _CLASSES[kind].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None


def parse_request(data: bytes) -> Message:
    request = parse("Request", data)
    if request is None:
        raise GameError(
            f"The game sent {len(data)} bytes that are not an ML-Agents message. "
            "Check that the program on this port is a Unity game with the ML-Agents package."
        )
    return request


def unpack_shape(packed: bytes) -> tuple[int, ...]:
    """Shapes stay packed until they are needed, since bytes are quicker to compare."""
    sizes = parse("Integers", field(1, packed))
    if sizes is None:
        raise GameError("The game sent an observation whose shape cannot be read.")
    return tuple(sizes.values)


@dataclass(frozen=True)
class GameVersions:
    communicator: tuple[int, int, int]
    package: tuple[int, int, int] | None  # None if the game's own fork gave no number
    package_text: str

    @classmethod
    def read(cls, communicator: str, package: str) -> Self:
        numbers = _numbers(communicator)
        if numbers is None or numbers[0] != 1:
            raise GameError(
                f"The game speaks version {communicator[:40]!r} of the ML-Agents protocol "
                f"(package {package[:40]!r}), but tiltyard speaks 1.0 to {COMMUNICATOR_VERSION}. "
                "Build the game with com.unity.ml-agents 2.0 to 4.1."
            )
        return cls(numbers, _numbers(package), package[:40])

    @property
    def trainer_package(self) -> str:
        """The version to claim. Package 1.0.8 hangs up on a trainer above 0.25."""
        return "0.20.0" if self.communicator < (1, 1) else "1.1.0"

    @property
    def reads_actions_as_floats(self) -> bool:
        return self.communicator < (1, 3)

    @property
    def loads_our_models(self) -> bool:
        return self.package is None or self.package >= (2,)

    @property
    def runs_barracuda(self) -> bool:
        return self.package is not None and self.package < (3,)

    @property
    def declares_channels_last(self) -> bool:
        return self.runs_barracuda

    @property
    def writes_channels_last(self) -> bool:
        """Packages 3.0.0 to 4.0.0 do so although they declare channels first."""
        return self.package is not None and self.package <= (4, 0, 0)


def _numbers(version: str) -> tuple[int, int, int] | None:
    match = re.match(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version)
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


def varint(value: int) -> bytes:
    """A whole number, 0 or more, in protobuf's encoding."""
    encoded = b""
    while value > 0x7F:
        encoded += bytes((value & 0x7F | 0x80,))
        value >>= 7
    return encoded + bytes((value,))


def field_head(number: int, length: int) -> bytes:
    """What precedes a string, a packed list or a sub-message of that length."""
    return varint(number << 3 | 2) + varint(length)


def field(number: int, payload: bytes) -> bytes:
    return field_head(number, len(payload)) + payload


def integer_field(number: int, value: int) -> bytes:
    return varint(number << 3) + varint(value)


# Status 400 rather than the QUIT command, which can crash a player.
STOP = field(1, integer_field(1, STATUS_STOP))

_GO_ON = field(1, integer_field(1, STATUS_OK))
_RESET_COMMAND = integer_field(4, 1)
# Everything but number 5, training analytics.
_CAPABILITIES = b"".join(integer_field(number, 1) for number in (1, 2, 3, 4, 6, 7))


def welcome(versions: GameVersions, seed: int, num_areas: int) -> bytes:
    initialization = (
        integer_field(1, seed)
        + field(2, COMMUNICATOR_VERSION.encode())
        + field(3, versions.trainer_package.encode())
        + field(4, _CAPABILITIES)
        + integer_field(5, num_areas)
    )
    return _GO_ON + field(3, field(2, initialization))


def reset(side_channel: bytes) -> bytes:
    return _command(_RESET_COMMAND, side_channel)


def step(behaviors: Iterable[bytes], side_channel: bytes) -> bytes:
    """`behaviors` holds what each `ActionWriter` wrote."""
    return _command(b"".join(behaviors), side_channel)


def _command(body: bytes, side_channel: bytes) -> bytes:
    if side_channel:
        body += field(5, side_channel)
    reply = _GO_ON + field(3, field(1, body))
    if len(reply) > MAX_REPLY_BYTES:
        what, cure = "actions", "Put fewer agents in the scene, and raise --num-envs instead."
        if len(side_channel) > len(reply) / 2:
            what, cure = "side-channel messages", "Send less at a time."
        raise GameError(
            f"The {what} for one step take {len(reply):,} bytes, but Unity accepts at most "
            f"{MAX_REPLY_BYTES:,}. {cure}"
        )
    return reply


class ActionWriter:
    """Encodes one behaviour's actions. All agents' records have one layout, so numpy fills them."""

    def __init__(
        self, wire_name: str, spec: ActionSpec, *, as_floats: bool, any_index: bool = False
    ) -> None:
        """With `any_index`, there is room for any number: a negative one takes 64 bits."""
        self._name = field(1, wire_name.encode())
        # Protobuf allows a varint to be padded, so every index can take the widest one's room.
        widest = 2**64 - 1 if any_index else max(spec.branches, default=1) - 1
        self._index_bytes = 4 if as_floats else len(varint(widest))
        places = np.arange(self._index_bytes, dtype=np.uint64)
        self._shifts, self._goes_on = 7 * places, np.uint64(0x80) * (places < places[-1])
        self._as_floats = as_floats
        self._continuous_bytes = 4 * spec.continuous
        self._discrete_bytes = self._index_bytes * len(spec.branches)

        continuous = _blank_field(1 if as_floats else 6, self._continuous_bytes)
        discrete = _blank_field(1 if as_floats else 7, self._discrete_bytes)
        self._blank = field(1, continuous + discrete)
        index_type = ("<f4", ()) if as_floats else ("u1", (self._index_bytes,))
        self._layout = np.dtype(
            {
                "names": ["continuous", "discrete"],
                "formats": [
                    ("<f4", (spec.continuous,)),
                    (index_type[0], (len(spec.branches), *index_type[1])),
                ],
                "offsets": [
                    len(self._blank) - len(discrete) - self._continuous_bytes,
                    len(self._blank) - self._discrete_bytes,
                ],
                "itemsize": len(self._blank),
            }
        )
        self._prepare(0)

    def write(self, actions: Actions) -> bytes:
        if len(actions.continuous) != self._rows:
            self._prepare(len(actions.continuous))
        if self._continuous_bytes:
            self._continuous[...] = actions.continuous
        if self._discrete_bytes:
            if self._as_floats:
                self._discrete[...] = actions.discrete
            elif self._index_bytes == 1:
                self._discrete[:, :, 0] = actions.discrete
            else:
                indices = actions.discrete.astype(np.uint64)[:, :, None]
                self._discrete[...] = indices >> self._shifts & 0x7F | self._goes_on
        return bytes(self._entry)

    def _prepare(self, rows: int) -> None:
        records = self._blank * rows
        named = self._name + field_head(2, len(records))
        head = field_head(1, len(named) + len(records)) + named
        self._rows = rows
        self._entry = bytearray(head + records)
        table = np.frombuffer(self._entry, self._layout, offset=len(head))
        self._continuous, self._discrete = table["continuous"], table["discrete"]


def _blank_field(number: int, length: int) -> bytes:
    return field(number, bytes(length)) if length else b""
