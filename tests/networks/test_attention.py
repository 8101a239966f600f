import torch
from torch.testing import assert_close

from tests.support.specs import perturb, seeded
from tiltyard.networks.attention import EntityAttention


def test_neither_the_order_of_entities_nor_padding_changes_the_result():
    block = EntityAttention([2], own_width=3, generator=seeded())
    perturb(block)
    first, second, padding, faint = [1.0, 2.0], [-1.0, 0.5], [0.0, 0.0], [0.07, 0.07]
    buffer = torch.tensor(
        [[first, second, padding], [second, faint, first], [first, padding, padding]]
    )

    pooled = block([buffer], torch.ones(3, 3))

    assert_close(pooled[0], pooled[1])
    assert not torch.allclose(pooled[0], pooled[2], atol=0.01)


def test_a_batch_with_no_entities_pools_to_zero_and_can_be_trained_on():
    block = EntityAttention([2], own_width=3, generator=seeded())

    pooled = block([torch.zeros(2, 4, 2)], torch.ones(2, 3))

    assert not pooled.any()
    assert not any(part.any() for part in torch.autograd.grad(pooled.sum(), [*block.parameters()]))


def test_the_path_for_gpus_gives_the_same_result_with_its_padding():
    block = EntityAttention([2, 3], own_width=3, generator=seeded())
    perturb(block)
    buffers = [torch.randn(5, 4, size, generator=seeded(size)) + 3 for size in (2, 3)]
    is_real = torch.rand(5, 8, generator=seeded()) < 0.5
    is_real[0] = False
    buffers = [b * real[..., None] for b, real in zip(buffers, is_real.split(4, 1), strict=True)]
    own = torch.randn(5, 3, generator=seeded())

    padded = block.with_padding(buffers, is_real, torch.nn.functional.silu(block.own(own)))

    assert_close(padded, block(buffers, own))
