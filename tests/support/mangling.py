"""Damage for fuzzing the readers of what games and recordings hold."""

import struct
import zlib

from hypothesis import strategies as st

from tests.support import wire

EDGE_NUMBERS = (0, 1, 2, 3, 4, -1, 127, 128, 2**13, 2**16, 2**26, 2**31 - 1, -(2**31))
_EDGE_BYTES = (
    b"",
    b"\0",
    b"\1",
    b"\xff",
    b"\xff\xff\xff\xff\x0f",
    b"\0\0\xc0\x7f",
    b"\0\0\x80\x7f",
)


def mangled(sound, rng):
    """A few bytes replaced, dropped, added or copied from elsewhere, or the end cut off."""
    data = bytearray(sound)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        place, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        patch = rng.choice([rng.choice(_EDGE_BYTES), rng.randbytes(1), data[source : source + 12]])
        replaced = rng.choice([len(patch)] * 6 + [0, 1, len(data)])
        data[place : place + replaced] = patch
    return bytes(data)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_file(height, width, rows, color_type=2, depth=8):
    """Any content under good checksums. Each of the `rows` starts with the byte of its filter."""
    head = struct.pack(">IIBBxxx", width, height, depth, color_type)
    chunks = ((b"IHDR", head), (b"IDAT", zlib.compress(rows)), (b"IEND", b""))
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


# Changed bytes seldom get past protobuf. These are well-formed, and wrong only in their meaning.
_numbers = st.sampled_from(EDGE_NUMBERS) | st.integers(1, 3)
_pngs = st.builds(
    png_file,
    st.integers(1, 2),
    st.integers(1, 2),
    st.just(bytes(18)),
    st.sampled_from([0, 2, 3, 6]),
)
odd_observations = st.builds(
    wire.observation,
    st.lists(_numbers, max_size=4) | st.lists(st.integers(1, 2), min_size=3, max_size=3),
    values=st.lists(st.floats(width=32), max_size=8),
    png=st.none() | st.lists(_pngs, max_size=2).map(b"".join),
    properties=st.sampled_from([(), (1,), (4, 1), (1, 2, 2), (2, 2, 1), (0, 0, 0), (9,)]),
    mapping=st.just(()) | st.lists(_numbers, max_size=4),
    name=st.text(max_size=3),
)
odd_brains = st.builds(
    wire.brain,
    st.just("Cart?team=0"),
    _numbers,
    st.lists(_numbers, max_size=2),
    old=st.booleans(),
)
