"""Unity's side of the protocol, sharing no code with the trainer's side."""

import io
import struct
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
PROPERTIES = uuid.UUID("60ccf7d0-4f7e-11ea-b238-784f4387d1f7")
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")


def _base128(value):
    value %= 2**64
    digits = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([digit + 128 for digit in digits[:-1]] + digits[-1:])


def put(tag, value):
    """One field. As in proto3, zeros and empty lists are left out."""
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return _base128(tag * 8 + 2) + _base128(len(value)) + value
    if not value:
        return b""
    if isinstance(value, list | tuple):
        return put(tag, b"".join(_base128(int(item)) for item in value))
    if isinstance(value, float):
        return _base128(tag * 8 + 5) + struct.pack("<f", value)
    return _base128(tag * 8) + _base128(value)


def _take_number(stream):
    value = shift = 0
    while (digit := stream.read(1)[0]) >= 128:
        value, shift = value + (digit - 128 << shift), shift + 7
    return value + (digit << shift)


def fields(data):
    """The values under each tag, for messages of integers and bytes."""
    found, stream = defaultdict(list), io.BytesIO(data)
    while stream.tell() < len(data):
        tag, kind = divmod(_take_number(stream), 8)
        assert kind in (0, 2)
        value = _take_number(stream)
        if kind == 2:
            length, value = value, stream.read(value)
            assert len(value) == length
        found[tag].append(value)
    return found


def _numbers(data):
    stream, found = io.BytesIO(data), []
    while stream.tell() < len(data):
        found.append((_take_number(stream) + 2**63) % 2**64 - 2**63)  # they are signed
    return found


def header(status=200):
    return put(1, put(1, status))


def hello(package="4.0.3", communicator="1.5.0"):
    introduction = put(1, "AcademySingleton") + put(2, communicator) + put(7, package)
    return header() + put(2, put(2, introduction))


def brain(name, continuous=0, branches=(), *, old=False):
    if old:
        return put(7, name) + put(3, branches or [continuous]) + put(6, not branches)
    return put(7, name) + put(9, put(1, continuous) + put(2, len(branches)) + put(3, branches))


def observation(shape, *, values=None, png=None, properties=(), mapping=(), name="", goal=False):
    if png is None:
        data = put(4, put(1, np.asarray(values, "<f4").tobytes()))
    else:
        data = put(2, 1) + put(3, png)
    return put(1, shape) + data + put(5, mapping) + put(6, properties) + put(7, goal) + put(8, name)


def vector(values, name="vector"):
    return observation([len(values)], values=values, properties=[1], name=name)


def png_files(planes):
    """RGB files back to back for [planes, height, width] bytes, the last padded with black."""
    padded = np.concatenate([planes, np.zeros((-len(planes) % 3, *planes.shape[1:]), np.uint8)])
    files = io.BytesIO()
    for first in range(0, len(padded), 3):
        Image.fromarray(np.dstack(padded[first : first + 3])).save(files, "PNG", compress_level=1)
    return files.getvalue()


def image(pixels, package="4.0.3", *, compress=True, name="camera", goal=False):
    """[channels, height, width] bytes, in the way of that version of the package."""
    version = tuple(int(part) for part in package.split("-")[0].split("."))
    channels_last = np.moveaxis(pixels, 0, 2)
    shape, properties = (pixels.shape, (1, 2, 2))
    if version[0] < 3:
        shape, properties = (channels_last.shape, (2, 2, 1) if version >= (1, 8) else ())
    if not compress:
        values = (pixels if version > (4, 0, 0) else channels_last) / 255
        return observation(shape, values=values, properties=properties, name=name, goal=goal)
    png = png_files(pixels.repeat(3, axis=0) if len(pixels) == 1 else pixels)
    return observation(shape, png=png, properties=properties, name=name, goal=goal)


def record(
    agent_id,
    observations,
    *,
    reward=0.0,
    done=False,
    interrupted=False,
    forbidden=(),
    group_id=0,
    group_reward=0.0,
):
    scalars = put(7, float(reward)) + put(8, done) + put(9, interrupted) + put(10, agent_id)
    sensors = b"".join(put(13, one) for one in observations)
    return scalars + put(11, forbidden) + sensors + put(14, group_id) + put(15, float(group_reward))


def request(records_by_name, brains=(), side_channel=b""):
    entries = b"".join(
        put(2, put(1, name) + put(2, b"".join(put(1, one) for one in records)))
        for name, records in records_by_name.items()
    )
    described = put(2, b"".join(put(5, one) for one in brains)) if brains else b""
    return header() + put(2, put(1, entries + put(3, side_channel)) + described)


def frame(channel, payload):
    return channel.bytes_le + struct.pack("<i", len(payload)) + payload


def statistic(tag, value, aggregation=0):
    text = struct.pack("<i", len(tag)) + tag.encode()
    return frame(STATISTICS, text + struct.pack("<fi", value, aggregation))


def float_property(key, value):
    return frame(PROPERTIES, struct.pack("<i", len(key)) + key.encode() + struct.pack("<f", value))


@dataclass
class Reply:
    status: int
    welcome: dict | None = None
    has_command: bool = False
    is_reset: bool = False
    actions: dict = field(default_factory=dict)  # name: [(continuous, discrete, old floats)]
    engine: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)  # name: a number, or [kind, seed, numbers...]
    messages: list = field(default_factory=list)  # of other channels: (UUID, bytes)


def read_reply(data):
    message = fields(data)
    reply = Reply(status=fields(message[1][0])[1][0])
    given = fields(b"".join(message[3]))
    for welcome in map(fields, given[2]):
        reply.welcome = {
            "seed": sum(welcome[1]),
            "communicator": welcome[2][0].decode(),
            "package": welcome[3][0].decode(),
            "capabilities": sorted(fields(welcome[4][0])),
            "num_areas": sum(welcome[5]),
        }
    for command in map(fields, given[1]):
        reply.has_command, reply.is_reset = True, command[4] == [1]
        for entry in map(fields, command[1]):
            reply.actions[entry[1][0].decode()] = [
                (_floats(action[6]), _numbers(b"".join(action[7])), _floats(action[1]))
                for action in map(fields, fields(entry[2][0])[1])
            ]
        _read_side_channel(b"".join(command[5]), reply)
    return reply


def _floats(parts):
    return np.frombuffer(b"".join(parts), "<f4").tolist()


def _read_side_channel(data, reply):
    while data:
        channel, (length,) = uuid.UUID(bytes_le=data[:16]), struct.unpack("<i", data[16:20])
        payload, data = data[20 : 20 + length], data[20 + length :]
        if channel not in (ENGINE, PARAMETERS):
            reply.messages.append((channel, payload))
            continue
        (first,), rest = struct.unpack("<i", payload[:4]), payload[4:]
        if channel == ENGINE:
            name = ("size", "quality", "time_scale", "target_frame_rate", "capture_frame_rate")
            reply.engine[name[first]] = np.frombuffer(rest, "<f4" if first == 2 else "<i4").tolist()
        else:
            reply.parameters[rest[:first].decode("ascii")] = _read_parameter(rest[first:])


def _read_parameter(data):
    if data[:4] == bytes(4):
        return struct.unpack("<f", data[4:])[0]
    _, seed, kind = struct.unpack("<iii", data[:12])
    numbers = _floats([data[16 if kind == 2 else 12 :]])
    assert len(numbers) == (struct.unpack("<i", data[12:16])[0] if kind == 2 else 2)
    return [("uniform", "gaussian", "multirange")[kind], seed, *numbers]
