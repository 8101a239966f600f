from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import silu
from torch.testing import assert_close

from tests.support.specs import perturb, seeded
from tiltyard.networks.flat import FEW_ROWS, FlatParameters
from tiltyard.networks.hypernetwork import HyperLayer
from tiltyard.networks.layers import layer_norm


def test_weights_are_generated_once_for_each_distinct_goal():
    layer = HyperLayer(3, 4, goal_width=2, generator=seeded())
    generated = []
    layer.second.register_forward_hook(lambda _, inputs, output: generated.append(len(output)))

    outputs = layer(torch.ones(5, 3), torch.eye(2)[[1, 0, 0, 1, 0]])

    assert generated == [2]
    assert_close(outputs, outputs[[0, 1, 1, 0, 1]])
    assert not torch.allclose(outputs[0], outputs[1])


def test_an_actor_generates_weights_only_for_goals_that_it_does_not_remember():
    layer = HyperLayer(3, 4, goal_width=2, generator=seeded()).requires_grad_(False)
    layer.remember_afresh()
    generated = []
    hook = layer.second.register_forward_hook(lambda *call: generated.append(len(call[2])))
    values, goals = torch.ones(2, 3), torch.eye(2)

    outputs = [layer(values, goals[rows]) for rows in ([0, 0], [1, 0], [0, 1], [1, 1])]
    hook.remove()

    assert generated == [1, 1]
    assert_close(torch.cat(outputs), plainly(layer, values, goals)[[0, 0, 1, 0, 0, 1, 1, 1]])


def test_goals_that_never_repeat_are_not_hoarded():
    layer = HyperLayer(3, 4, goal_width=1, generator=seeded()).requires_grad_(False)
    layer.remember_afresh()
    generated = []
    layer.second.register_forward_hook(lambda *_: generated.append(1))

    for goal in [*range(100), 0]:
        layer(torch.ones(1, 3), torch.tensor([[goal / 100]]))

    assert len(generated) == 101


def plainly(layer, values, goals):
    code = layer_norm(silu(layer.second(silu(layer.first(goals)))))
    matrices = layer.last(code).view(-1, layer.inputs, layer.outputs)
    return torch.einsum("ni,nio->no", values, matrices) + layer.bias


@given(
    inputs=st.integers(1, 9),
    outputs=st.integers(3, 40),
    kinds=st.integers(1, 2 * FEW_ROWS),
    rows=st.integers(1, 15) | st.just(150),
    uses=st.integers(1, 2),
    decay=st.booleans(),
    seed=st.integers(0, 999),
)
def test_outputs_and_the_flat_gradient_equal_the_plain_formulas(
    inputs, outputs, kinds, rows, uses, decay, seed
):
    layer, generator = HyperLayer(inputs, outputs, 2, seeded(seed)), seeded(seed)
    perturb(layer, seed)
    flat = FlatParameters([layer])
    values = torch.randn(rows, inputs, generator=generator)
    goals = torch.randn(kinds, 2, generator=generator)[torch.arange(rows) % kinds]

    def loss(apply):
        total = sum(apply(values + use, goals).square().mean() for use in range(uses))
        return total + layer.last.weight.square().sum() if decay else total

    flat.write_gradient(-loss(layer), flat.parameters)  # must leave nothing behind
    flat.write_gradient(loss(layer), flat.parameters)

    assert_close(layer(values, goals), plainly(layer, values, goals), rtol=1e-4, atol=1e-4)
    parts = torch.autograd.grad(loss(partial(plainly, layer)), flat.parameters)
    expected = torch.cat([part.flatten() for part in parts])
    assert_close(flat.gradient, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


def test_a_penalty_on_the_slope_has_the_plain_formulas_gradient():
    layer = HyperLayer(3, 4, 2, seeded())
    flat = FlatParameters([layer])
    values, goals = torch.randn(3, 3, generator=seeded()), torch.eye(2)[[0, 1, 0]].requires_grad_()

    def penalty(apply):
        (slope,) = torch.autograd.grad(apply(values, goals).sin().sum(), goals, create_graph=True)
        return slope.square().sum()

    flat.write_gradient(penalty(layer), flat.parameters)

    parts = torch.autograd.grad(penalty(partial(plainly, layer)), flat.parameters)
    expected = torch.cat([part.flatten() for part in parts])
    assert_close(flat.gradient, expected, rtol=1e-3, atol=1e-4)
