"""A linear layer whose weights are generated from the goal."""

import math
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from tiltyard.networks.flat import FEW_ROWS, apply_wide, array_of
from tiltyard.networks.layers import kaiming_linear, layer_norm, uniform_linear
from tiltyard.specs import Array

_FEW_PAIRS = 256  # of a row and a goal: up to here, one wasteful product beats sorting the rows
_MOST_REMEMBERED = 32
M = TypeVar("M", Array, Tensor)


class KnownMatrices(Generic[M]):
    """Those of an actor's latest goals. They hold until its weights change."""

    def __init__(self) -> None:
        self._by_goal: dict[bytes, M] = {}

    def of(self, goals: Array, generate: Callable[[Array], Iterable[M]]) -> list[M]:
        """One for each of these distinct goals. `generate` is given those that are new."""
        if len(goals) > _MOST_REMEMBERED:
            return list(generate(goals))
        known, keys = self._by_goal, [goal.tobytes() for goal in goals]
        if len(known.keys() | keys) > _MOST_REMEMBERED:
            known.clear()
        if new := [row for row, key in enumerate(keys) if key not in known]:
            known.update(zip([keys[row] for row in new], generate(goals[new]), strict=True))
        return [known[key] for key in keys]


class HyperLayer(nn.Module):
    """Computes x W(goal) + bias. On the CPU, W is generated once for each distinct goal."""

    def __init__(self, inputs: int, outputs: int, goal_width: int, generator: Generator) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.first = kaiming_linear(goal_width, outputs, generator)
        self.second = kaiming_linear(outputs, outputs, generator)
        size = inputs * outputs
        self.last = uniform_linear(outputs, size, 1 / math.sqrt(size), generator)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self._known: KnownMatrices[Tensor] | None = None

    def remember_afresh(self) -> None:
        """Keep each goal's W from now on. Only for acting: call it whenever the weights change."""
        self._known = KnownMatrices()

    def forward(self, values: Tensor, goals: Tensor) -> Tensor:
        # Finding the equal goals would make a GPU wait, and give one row the gradient of them all.
        if not values.is_cpu or goals.requires_grad:
            return self._row_by_row(values, goals)
        example, group = group_equal_rows(array_of(goals))
        distinct = goals[torch.as_tensor(example)]
        if len(example) <= FEW_ROWS and len(example) * len(goals) <= _FEW_PAIRS:
            return self._all_at_once(values, group, self._recall(distinct))
        if len(example) == len(goals):
            return self._row_by_row(values, goals)
        order = torch.as_tensor(np.argsort(group, kind="stable"))
        matrices = self._matrices(distinct).unbind()
        blocks = values.index_select(0, order).split_with_sizes(np.bincount(group).tolist())
        products = torch.cat([x @ matrix for x, matrix in zip(blocks, matrices, strict=True)])
        return products.index_select(0, order.argsort()) + self.bias

    def _row_by_row(self, values: Tensor, goals: Tensor) -> Tensor:
        return torch.bmm(values[:, None], self._matrices(goals))[:, 0] + self.bias

    def _all_at_once(self, values: Tensor, group: Array, matrices: Tensor) -> Tensor:
        is_own = torch.from_numpy(group[:, None, None] == np.arange(len(matrices))[:, None])
        return torch.addmm(self.bias, (values[:, None] * is_own).flatten(1), matrices.flatten(0, 1))

    def _recall(self, goals: Tensor) -> Tensor:
        if self._known is None:
            return self._matrices(goals)
        known = self._known.of(array_of(goals), lambda new: self._matrices(torch.from_numpy(new)))
        return torch.stack(known)

    def _matrices(self, goals: Tensor) -> Tensor:
        code = layer_norm(functional.silu(self.second(functional.silu(self.first(goals)))))
        return apply_wide(self.last, code).view(-1, self.inputs, self.outputs)


def group_equal_rows(array: Array) -> tuple[Array, Array]:
    """One row index for each group, and each row's group."""
    # Whole rows compared as bytes: far faster than a unique along an axis.
    keys = array.view(np.dtype((np.void, array[0].nbytes)))[:, 0].tolist()
    examples = {key: row for row, key in enumerate(keys)}
    groups = {key: group for group, key in enumerate(examples)}
    return np.array(list(examples.values())), np.array([groups[key] for key in keys])
