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
