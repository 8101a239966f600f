import numpy as np
import pytest
from numba import TypingError

from tiltyard.kernels.matmul import linear, linear_gradients, linear_input_gradient


def fenced(*shape):
    """An array of NaN between two fences, and a check that nothing was written to those."""
    memory = np.full(np.prod(shape) + 200, np.nan, np.float32)
    return memory[100:-100].reshape(shape), lambda: np.isnan([memory[:100], memory[-100:]]).all()


def check(rows, fan_in, width, random):
    inputs, weight, bias, delta = (
        random.standard_normal(shape, np.float32)
        for shape in ((rows, fan_in), (width, fan_in), width, (rows, width))
    )
    wanted = [inputs @ weight.T + bias, delta @ weight, delta.T @ inputs, delta.sum(axis=0)]
    found, fences = zip(*(fenced(*each.shape) for each in wanted), strict=True)

    linear(inputs, weight, bias, found[0])
    linear_input_gradient(delta, weight, found[1])
    linear_gradients(delta, inputs, found[2], found[3])

    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-4, rtol=1e-5)
    assert all(is_whole() for is_whole in fences)


def test_products_equal_those_of_numpy_at_every_edge_of_a_tile():
    random = np.random.default_rng(0)
    sizes = [*range(20), 31, 32, 33, 255, 256, 257, 272]
    for rows, fan_in, width in random.choice(sizes, (600, 3)):
        check(rows, fan_in, width, random)


@pytest.mark.parametrize("sizes", [(3, 700, 21), (700, 21, 3), (21, 3, 700), (410, 411, 412)])
def test_so_do_long_and_large_ones(sizes):
    check(*sizes, np.random.default_rng(0))


def test_an_array_in_another_order_is_refused_instead_of_misread():
    square = np.eye(3, dtype=np.float32)
    with pytest.raises(TypingError, match="C-contiguous"):
        linear_input_gradient(square.T, square, square.copy())
