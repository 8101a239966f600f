import pytest
import torch
from torch.testing import assert_close

from tests.support.specs import seeded
from tiltyard.networks.visual import SMALLEST_SIDE, ImageEncoder
from tiltyard.settings.network import VisualEncoder


@pytest.mark.parametrize(
    ("kind", "features"),
    [
        (VisualEncoder.SIMPLE, 32 * 9 * 9),
        (VisualEncoder.NATURE_CNN, 64 * 7 * 7),
        (VisualEncoder.RESNET, 32 * 9 * 9),
        (VisualEncoder.MATCH3, 144 * 80 * 80),
        (VisualEncoder.FULLY_CONNECTED, 3 * 84 * 84),
    ],
)
def test_an_84_pixel_image_leaves_as_many_features_as_in_ml_agents(kind, features):
    assert ImageEncoder((3, 84, 84), kind, 1, seeded()).dense.in_features == features


@pytest.mark.parametrize("kind", VisualEncoder)
def test_the_smallest_image_is_encoded_alike_from_bytes_and_from_floats(kind):
    shape = (2, SMALLEST_SIDE[kind], SMALLEST_SIDE[kind])
    encoder = ImageEncoder(shape, kind, 6, seeded())
    pixels = torch.randint(256, (3, *shape), dtype=torch.uint8, generator=seeded())

    assert_close(encoder(pixels), encoder(pixels / 255))
