"""Decoding of the PNG files that Unity puts back to back in one observation."""

import struct
import zlib

import numpy as np
from PIL import Image

from tiltyard.specs import Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEAD = struct.Struct(">I4s")
_IMAGE_HEAD = struct.Struct(">IIBBxxB")
_MODES = {0: "L", 2: "RGB", 4: "LA", 6: "RGBA"}  # by PNG colour type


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
        mode = _mode(head, height, width)
        if len(planes) + len(mode) > most_planes:
            raise PngError(f"it holds more than {most_planes} colour planes")
        try:
            # Image.open takes longer to set up than a small image takes to decode.
            image = Image.frombytes(mode, (width, height), pixels, "zip", mode)
        except (ValueError, OSError):
            raise PngError("its pixels cannot be inflated") from None
        colors = np.ndarray((height, width, len(mode)), np.uint8, image.tobytes())
        planes.extend(colors.transpose(2, 0, 1))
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


def _mode(head: bytes, height: int, width: int) -> str:
    columns, rows, depth, color_type, interlaced = _header_fields(head)
    if (rows, columns) != (height, width):
        hint = " (a compressed grid sensor must be square)" if rows == width else ""
        raise PngError(
            f"it is {columns} pixels wide and {rows} high, but the sensor declares "
            f"{width} and {height}{hint}"
        )
    if depth != 8 or color_type not in _MODES or interlaced:
        raise PngError("it is not 8-bit grey or colour, without a palette or interlacing")
    return _MODES[color_type]
