import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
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


@given(
    kind=st.sampled_from([VisualEncoder.SIMPLE, VisualEncoder.NATURE_CNN, VisualEncoder.MATCH3]),
    channels=st.integers(1, 5),
    growth=st.tuples(st.floats(1, 2.2), st.floats(1, 2.2)),
    rows=st.integers(1, 15),
    is_uint8=st.booleans(),
    seed=st.integers(0, 999),
)
@settings(max_examples=40)
def test_kernels_give_the_outputs_and_gradients_of_torchs_layers(
    kind, channels, growth, rows, is_uint8, seed
):
    shape = (channels, *(int(SMALLEST_SIDE[kind] * factor) for factor in growth))
    encoder = ImageEncoder(shape, kind, 5, seeded(seed))
    images = torch.randint(256, (rows, *shape), generator=seeded(seed), dtype=torch.uint8)
    pull = torch.randn(rows, 5, generator=seeded(seed))
    reference = copy.deepcopy(encoder).double()
    nearest = []  # to a kink, where rounding could choose either slope
    for layer in [*reference.stages[::2], reference.dense]:
        layer.register_forward_hook(lambda *call: nearest.append(call[2].abs().min()))
    encoder.stages.register_forward_hook(lambda *_: pytest.fail("torch's layers ran"))

    outputs = encoder(images if is_uint8 else images / 255)
    expected = reference(images.double() / 255)

    assert_close(outputs, expected.float(), rtol=1e-4, atol=1e-5)
    assume(min(nearest) > 1e-6)
    gradients = torch.autograd.grad(outputs, list(encoder.parameters()), pull)
    wanted = torch.autograd.grad(expected, list(reference.parameters()), pull.double())
    for ours, theirs in zip(gradients, wanted, strict=True):
        assert_close(ours, theirs.float(), rtol=1e-3, atol=1e-4 * float(theirs.abs().max()))


def test_images_shared_among_threads_give_the_outputs_and_gradients_of_one(monkeypatch):
    encoder = ImageEncoder((3, 84, 84), VisualEncoder.NATURE_CNN, 4, seeded())
    images = torch.randint(256, (10, 3, 84, 84), generator=seeded(), dtype=torch.uint8)

    def differentiate(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        outputs = encoder(images)
        return outputs, *torch.autograd.grad(outputs.square().sum(), list(encoder.parameters()))

    assert_close(differentiate(3), differentiate(1))


def test_images_that_require_a_gradient_can_be_differentiated_twice():
    encoder = ImageEncoder((3, 20, 20), VisualEncoder.SIMPLE, 4, seeded())
    images = torch.rand(2, 3, 20, 20, generator=seeded(), requires_grad=True)

    (slope,) = torch.autograd.grad(encoder(images).sum(), images, create_graph=True)
    slope.square().sum().backward()

    assert encoder.stages[0].weight.grad.any()


def test_an_image_of_another_shape_is_refused():
    encoder = ImageEncoder((3, 40, 40), VisualEncoder.SIMPLE, 4, seeded())

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        encoder(torch.zeros(1, 3, 20, 20))
