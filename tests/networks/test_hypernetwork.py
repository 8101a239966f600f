import pytest
import torch
from torch.testing import assert_close

from tests.support.specs import seeded
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.hypernetwork import HyperLayer


def test_weights_are_generated_once_for_each_distinct_goal():
    layer = HyperLayer(3, 4, goal_width=2, generator=seeded())
    generated = []
    layer.second.register_forward_hook(lambda _, inputs, output: generated.append(len(output)))

    outputs = layer(torch.ones(5, 3), torch.eye(2)[[1, 0, 0, 1, 0]])

    assert generated == [2]
    assert_close(outputs, outputs[[0, 1, 1, 0, 1]])
    assert not torch.allclose(outputs[0], outputs[1])


@pytest.mark.parametrize("uses", [1, 2])
def test_the_gradient_written_in_place_is_the_true_one(uses):
    layer = HyperLayer(3, 4, 2, seeded())
    flat = FlatParameters([layer])
    values, goals = torch.randn(5, 3, generator=seeded()), torch.eye(2)[[0, 1, 1, 0, 1]]

    def loss():
        return sum(layer(values + use, goals).square().sum() for use in range(uses))

    flat.write_gradient(loss(), flat.parameters)

    direction = torch.randn(flat.values.shape, generator=seeded(1))
    with torch.no_grad():
        flat.values += 1e-3 * direction
        above = loss()
        flat.values -= 2e-3 * direction
        slope = (above - loss()) / 2e-3
    assert float(flat.gradient @ direction) == pytest.approx(float(slope), rel=0.01)
