"""Adam on the CPU, in one pass over the flat parameters."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tiltyard.backends.lanes import Lanes
from tiltyard.backends.models import Trainable, span_of
from tiltyard.kernels.adam import adam_step, factored_adam_step, squared_norm
from tiltyard.specs import Array

_WORK_PER_PARAMETER = 16  # it waits on memory for about as long as this many multiply-adds take

_Step = Callable[[float, float, float], None]  # takes the count, the rate and the gradient's scale


class _Product(NamedTuple):
    """A matrix whose gradient is left.T @ right."""

    span: slice
    left: Array
    right: Array

    def squared_norm(self) -> float:
        # Rounding may leave a sum of nearly cancelling terms below zero.
        with np.errstate(all="ignore"):
            return abs(float(np.vdot(self.left @ self.left.T, self.right @ self.right.T)))


class FusedAdam:
    def __init__(self, model: Trainable, max_norm: float | None, lanes: Lanes) -> None:
        self._flat = model.flat
        self._gradient = model.flat.written_gradient.numpy()
        self._state = [
            whole.numpy() for whole in (model.flat.values, model.adam_mean, model.adam_square)
        ]
        self._work = _WORK_PER_PARAMETER * len(self._gradient)
        self._lanes = lanes
        self._count = lanes.count_for(self._work)
        self._usual_plan = self._plan([])
        self._steps = model.adam_steps.numpy()
        self._max_norm = max_norm or math.inf
        self.skipped = 0

    def step(self, learning_rate: float) -> None:
        products = [
            _Product(span_of(matrix), left.numpy(), right.numpy())
            for matrix, (left, right) in self._flat.factors.items()
        ]
        norms, steps = self._plan(products) if products else self._usual_plan
        written = len(self._gradient) - sum(span.stop - span.start for span, _, _ in products)
        squares = [
            *self._lanes.run(norms, _WORK_PER_PARAMETER * written // 4),
            *map(_Product.squared_norm, products),
        ]
        norm = math.sqrt(sum(squares))
        if not math.isfinite(norm):
            self.skipped += 1
            return
        self._steps += 1
        shared = (float(self._steps), learning_rate, 1 / max(norm / self._max_norm, 1.0))
        self._lanes.run([partial(_take, share, *shared) for share in steps], self._work)

    def take_skipped(self) -> int:
        skipped, self.skipped = self.skipped, 0
        return skipped

    def _plan(
        self, products: Sequence[_Product]
    ) -> tuple[list[Callable[[], float]], list[list[_Step]]]:
        """Each lane takes an equal share of every product, and of every stretch between them."""
        ends = sorted(end for span, _, _ in products for end in (span.start, span.stop))
        ends = [0, *ends, len(self._gradient)]
        gradients: list[list[Array]] = [[] for _ in range(self._count)]
        steps: list[list[_Step]] = [[] for _ in range(self._count)]
        for start, end in zip(ends[::2], ends[1::2], strict=True):
            for lane, (low, high) in enumerate(self._shares(start, end)):
                values, mean, square = (whole[low:high] for whole in self._state)
                gradients[lane].append(self._gradient[low:high])
                steps[lane].append(partial(adam_step, values, gradients[lane][-1], mean, square))
        for span, left, right in products:
            values, mean, square = (whole[span].reshape(left.shape[1], -1) for whole in self._state)
            step = partial(factored_adam_step, values, left, right, mean, square)
            for lane, (low, high) in enumerate(self._shares(0, len(values))):
                steps[lane].append(partial(step, low, high))
        return [partial(_squared_norm, parts) for parts in gradients], steps

    def _shares(self, start: int, end: int) -> list[tuple[int, int]]:
        lanes = range(self._count + 1)
        return list(pairwise(start + (end - start) * lane // self._count for lane in lanes))


def _squared_norm(parts: Sequence[Array]) -> float:
    return sum(map(squared_norm, parts))


def _take(steps: Sequence[_Step], count: float, rate: float, scale: float) -> None:
    for step in steps:
        step(count, rate, scale)
