import contextlib
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support import wire
from tests.support.mangling import png_chunk
from tests.support.scripted import picture
from tests.unity.conversation import Conversation
from tiltyard.errors import GameError
from tiltyard.settings.game import ImageOrder
from tiltyard.unity.codec import BLANK_MESSAGES_BEFORE_WARNING, PngError, decode_planes

PACKAGES = ["1.0.8", "2.0.1", "3.0.0-exp.1", "4.0.0", "4.0.1"]
PIXELS = picture(0)
PNG = wire.png_files(PIXELS)


def flat(*values):
    return np.array(values, np.uint8).reshape(-1, 1, 1) * np.ones((2, 2), np.uint8)


def saved_as(mode):
    file = io.BytesIO()
    Image.fromarray(np.dstack(PIXELS)).convert(mode).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("package", PACKAGES)
def test_uncompressed_pixels_arrive_unscrambled_from_every_package(package):
    seen = Conversation(package).observe(wire.image(PIXELS, package, compress=False))

    assert (seen.dtype, seen.flags.c_contiguous) == (np.float32, True)
    np.testing.assert_allclose(seen * 255, PIXELS, atol=1e-4)


@pytest.mark.parametrize("package", PACKAGES)
def test_png_pixels_arrive_as_bytes_from_every_package(package):
    seen = Conversation(package).observe(wire.image(PIXELS, package))

    np.testing.assert_array_equal(seen, PIXELS, strict=True)


@pytest.mark.parametrize(
    ("announced", "written_like", "order"),
    [("4.0.0", "4.0.1", ImageOrder.CHW), ("4.0.1", "4.0.0", ImageOrder.HWC)],
)
def test_the_order_flag_overrides_the_package_version(announced, written_like, order):
    observation = wire.image(PIXELS, written_like, compress=False)

    seen = Conversation(announced, order=order).observe(observation)

    np.testing.assert_allclose(seen * 255, PIXELS, atol=1e-4)


@pytest.mark.parametrize(
    ("planes", "name", "mapping", "expected"),
    [
        ([1, 2, 3, 4, 5], "camera", [], [1, 2, 3, 4, 5]),
        ([255, 255, 254], "camera", [], [255]),
        ([255, 0, 0], "Grid-OneHot", [], [255]),
        ([10, 20, 60, 200, 200, 200], "stack", [0, 0, 0, 1, 1, 1], [30, 200]),
        ([1, 2, 3, 4, 5, 6], "stack", [1, 0, -1, 2, 3, -1], [2, 1, 4, 5]),
    ],
)
def test_the_planes_of_concatenated_files_become_channels(planes, name, mapping, expected):
    png = wire.png_files(flat(*planes))
    observation = wire.observation([len(expected), 2, 2], png=png, mapping=mapping, name=name)

    np.testing.assert_array_equal(Conversation().observe(observation), flat(*expected))


def stack_of_three(*frames):
    """Of four channels each, so a frame takes two files."""
    png = b"".join(wire.png_files(flat(*frame)) for frame in frames)
    mapping = [c for first in (0, 4, 8) for c in (*range(first, first + 4), -1, -1)]
    return wire.observation([12, 2, 2], png=png, mapping=mapping, name="StackingSensor_size3_Grid")


def test_one_black_file_stands_for_a_whole_frame_from_before_the_episode():
    black, older, newer = [0, 0, 0], [1, 2, 3, 4], [5, 6, 7, 8]

    first = Conversation("4.0.0").observe(stack_of_three(black, black, older))
    second = Conversation("4.0.0").observe(stack_of_three(black, older, newer))

    np.testing.assert_array_equal(first, flat(*[0] * 8, *older))
    np.testing.assert_array_equal(second, flat(*[0] * 4, *older, *newer))
    with pytest.raises(GameError, match="12 colour planes instead of 18"):
        Conversation("4.0.0").observe(stack_of_three(older, newer))


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("LA", 2), ("RGBA", 4), ("RGBA", 3)])
def test_gray_and_transparent_files_give_the_planes_that_they_hold(mode, channels):
    png = saved_as(mode)
    expected = np.atleast_3d(Image.open(io.BytesIO(png))).transpose(2, 0, 1)[:channels]

    seen = Conversation().observe(wire.observation([channels, 20, 24], png=png))

    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize(("mode", "color_type"), [("L", 0), ("LA", 4), ("RGB", 2), ("RGBA", 6)])
@pytest.mark.parametrize("levels", [3, 256])  # few levels make ties in Paeth's filter
def test_every_filter_is_undone_as_pillow_undoes_it(mode, color_type, levels):
    lines = np.random.default_rng(0).integers(levels, size=(40, 1 + 9 * len(mode)), dtype=np.uint8)
    lines[:, 0] = np.resize([4, 0, 4, 1, 2, 3, 4], 40)
    png = png_of(lines, 9, color_type)

    planes = decode_planes(png, 40, 9, most_planes=4)

    assert np.array_equal(np.dstack(planes), np.atleast_3d(Image.open(io.BytesIO(png))))


@pytest.mark.parametrize("lines", [[[0, 7], [5, 7]], [[0], [7]]])
def test_an_unknown_filter_and_missing_pixels_are_refused(lines):
    with pytest.raises(PngError, match="cannot be inflated"):
        decode_planes(png_of(np.uint8(lines), 1, 0), 2, 1, most_planes=1)


def png_of(lines, width, color_type):
    head = struct.pack(">IIBBBBB", width, len(lines), 8, color_type, 0, 0, 0)
    chunks = [(b"IHDR", head), (b"IDAT", zlib.compress(lines.tobytes())), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def test_a_signature_inside_a_file_does_not_split_it():
    png = PNG[:33] + png_chunk(b"teXt", PNG[:8] + b"IEND") + PNG[33:]

    seen = Conversation().observe(wire.observation(PIXELS.shape, png=png))

    np.testing.assert_array_equal(seen, PIXELS)


@pytest.mark.parametrize(
    ("png", "complaint"),
    [
        (b"", "signature"),
        (PNG[:-5], "cut short"),
        (PNG[:60] + b"?" + PNG[61:], "checksum"),
        (PNG[:33] + png_chunk(b"IDAT", b"not deflated") + PNG[-12:], "inflated"),
        (PNG[:8] + PNG[33:], "header"),
        (wire.png_files(PIXELS[:, :10]), "24 pixels wide and 10 high"),
        (saved_as("L"), "1 colour planes instead of 3"),
        (saved_as("P"), "palette"),
        (PNG * 50, "more than 12"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_png_names_behavior_and_sensor(png, complaint):
    with pytest.raises(GameError, match=f"'Cart', sensor 'eye'.*{complaint}"):
        Conversation().observe(wire.observation(PIXELS.shape, png=png, name="eye"))


def test_a_mapping_that_leaves_a_channel_empty_is_refused():
    with pytest.raises(GameError, match=r"mapping \[0, 2, 2\]"):
        Conversation().observe(wire.observation(PIXELS.shape, png=PNG, mapping=[0, 2, 2]))


def test_mangled_pixels_under_a_good_checksum_never_raise_anything_else():
    rng, conversation, accepted = random.Random(0), Conversation(), 0
    for _ in range(500):
        rows = bytearray(20 * (1 + 3 * 24))
        rows[rng.randrange(20) * 73] = rng.randrange(10)  # a row's filter; only 0 to 4 exist
        deflated = bytearray(zlib.compress(rows))
        deflated[rng.randrange(len(deflated))] ^= rng.choice([0, rng.randrange(256)])
        png = PNG[:33] + png_chunk(b"IDAT", bytes(deflated)) + PNG[-12:]
        with contextlib.suppress(GameError):
            conversation.observe(wire.observation(PIXELS.shape, png=png))
            accepted += 1

    assert 0 < accepted < 500


@pytest.mark.parametrize(
    ("name", "second_frame", "warnings"),
    [("eye", flat(9, 9, 0), 1), ("eye", PIXELS[:, :2, :2], 0), ("Grid-OneHot", flat(9, 9, 0), 0)],
)
def test_only_a_camera_that_never_shows_anything_is_reported_once(name, second_frame, warnings):
    conversation, blank = Conversation(), flat(9, 9, 0)

    for frame in [blank, second_frame, *[blank] * 2 * BLANK_MESSAGES_BEFORE_WARNING]:
        conversation.observe(wire.image(frame, name=name))

    assert len(conversation.warnings) == warnings
    for warning in conversation.warnings:
        assert "behaviour 'Cart', sensor 'eye'" in warning
