import torch
from torch.testing import assert_close

from tests.support.specs import seeded
from tiltyard.networks.hypernetwork import HyperLayer


def test_weights_are_generated_once_for_each_distinct_goal():
    layer = HyperLayer(3, 4, goal_width=2, generator=seeded())
    generated = []
    layer.last.register_forward_hook(lambda _, inputs, output: generated.append(len(output)))

    outputs = layer(torch.ones(5, 3), torch.eye(2)[[1, 0, 0, 1, 0]])

    assert generated == [2]
    assert_close(outputs, outputs[[0, 1, 1, 0, 1]])
    assert not torch.allclose(outputs[0], outputs[1])
