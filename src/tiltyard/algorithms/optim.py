"""Adam over flat parameter memory: one pass of a kernel on the CPU, and PyTorch's on a GPU."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch

# The function, because making an Optimizer object imports the compiler, which takes seconds.
from torch.optim.adam import adam

from tiltyard.kernels.jit import kernel
from tiltyard.kernels.threads import ThreadPool
from tiltyard.networks.model import Trainable, span_of
from tiltyard.specs import Array

_WORK_PER_PARAMETER = 16  # it waits on memory for about as long as this many multiply-adds take

_Step = Callable[[float, float, float], None]  # takes the count, the rate and the gradient's scale
BETAS = (0.9, 0.999)
EPSILON = 1e-8
f32 = np.float32


class Optimizer(Protocol):
    unsettled: int = 0  # steps that other threads are making, and that may yet be skipped

    def step(self, learning_rate: float) -> None:
        """Apply the model's gradient, unless it is not finite."""

    def take_skipped(self) -> int:
        """The steps skipped since the last call."""


class TorchAdam(Optimizer):
    def __init__(self, model: Trainable, max_norm: float | None) -> None:
        self._model = model
        self._max_norm = max_norm
        self._skipped = torch.zeros((), device=model.device)

    def step(self, learning_rate: float) -> None:
        model = self._model
        gradient = model.flat.gradient
        norm = gradient.dot(gradient).sqrt()
        unusable = norm.isfinite().logical_not().float()
        self._skipped += unusable
        if model.device.type == "mps" and unusable:  # some releases ignore found_inf there
            return
        if self._max_norm:
            gradient /= (norm / self._max_norm).clamp(min=1)
        adam(
            [model.flat.values],
            [gradient],
            [model.adam_mean],
            [model.adam_square],
            [],
            [model.adam_steps],
            fused=True,
            found_inf=unusable,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=learning_rate,
            weight_decay=0,
            eps=EPSILON,
            maximize=False,
        )

    def take_skipped(self) -> int:
        skipped = int(self._skipped)
        self._skipped.zero_()
        return skipped


class _Product(NamedTuple):
    """A matrix whose gradient is left.T @ right."""

    span: slice
    left: Array
    right: Array


def factored_squared_norm(left: Array, right: Array) -> float:
    """Of left.T @ right."""
    # Rounding may leave a sum of nearly cancelling terms below zero.
    with np.errstate(all="ignore"):
        return abs(float(np.vdot(left @ left.T, right @ right.T)))


class CpuAdam(Optimizer):
    def __init__(self, model: Trainable, max_norm: float | None, thread_pool: ThreadPool) -> None:
        self._flat = model.flat
        self._gradient = model.flat.written_gradient.numpy()
        self._state = [
            whole.numpy() for whole in (model.flat.values, model.adam_mean, model.adam_square)
        ]
        self._work = _WORK_PER_PARAMETER * len(self._gradient)
        self._thread_pool = thread_pool
        self._count = thread_pool.count_for(self._work)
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
            *self._thread_pool.run(norms, _WORK_PER_PARAMETER * written // 4),
            *(factored_squared_norm(left, right) for _, left, right in products),
        ]
        norm = math.sqrt(sum(squares))
        if not math.isfinite(norm):
            self.skipped += 1
            return
        self._steps += 1
        shared = (float(self._steps), learning_rate, 1 / max(norm / self._max_norm, 1.0))
        self._thread_pool.run([partial(_take, share, *shared) for share in steps], self._work)

    def take_skipped(self) -> int:
        skipped, self.skipped = self.skipped, 0
        return skipped

    def _plan(
        self, products: Sequence[_Product]
    ) -> tuple[list[Callable[[], float]], list[list[_Step]]]:
        """Each thread takes an equal share of every product, and of every stretch between them."""
        ends = sorted(end for span, _, _ in products for end in (span.start, span.stop))
        ends = [0, *ends, len(self._gradient)]
        gradients: list[list[Array]] = [[] for _ in range(self._count)]
        steps: list[list[_Step]] = [[] for _ in range(self._count)]
        for start, end in zip(ends[::2], ends[1::2], strict=True):
            for thread, (low, high) in enumerate(self._shares(start, end)):
                values, mean, square = (whole[low:high] for whole in self._state)
                gradients[thread].append(self._gradient[low:high])
                steps[thread].append(
                    partial(adam_step, values, gradients[thread][-1], mean, square)
                )
        for span, left, right in products:
            values, mean, square = (whole[span].reshape(left.shape[1], -1) for whole in self._state)
            step = partial(factored_adam_step, values, left, right, mean, square, right[:0])
            for thread, (low, high) in enumerate(self._shares(0, len(values))):
                steps[thread].append(partial(step, low, high))
        return [partial(_squared_norm, parts) for parts in gradients], steps

    def _shares(self, start: int, end: int) -> list[tuple[int, int]]:
        edges = (start + (end - start) * thread // self._count for thread in range(self._count + 1))
        return list(pairwise(edges))


def _squared_norm(parts: Sequence[Array]) -> float:
    return sum(map(squared_norm, parts))


def _take(steps: Sequence[_Step], count: float, rate: float, scale: float) -> None:
    for step in steps:
        step(count, rate, scale)


@kernel
def squared_norm(values: Array) -> float:
    total = f32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return float(total)


@kernel
def _unbiased(step: float, learning_rate: float) -> tuple[np.float32, np.float32]:
    return f32(learning_rate / (1 - BETAS[0] ** step)), f32(1 / np.sqrt(1 - BETAS[1] ** step))


@kernel
def _moved(
    g: np.float32, mean: np.float32, square: np.float32, rate: np.float32, unbias: np.float32
) -> tuple[np.float32, np.float32, np.float32]:
    """One parameter's descent and new moments (Kingma and Ba 2015, algorithm 1)."""
    m = f32(BETAS[0]) * mean + f32(1 - BETAS[0]) * g
    v = f32(BETAS[1]) * square + f32(1 - BETAS[1]) * g * g
    # The moments of an unused input decay into denormal numbers, which are very slow.
    return (
        rate * m / (np.sqrt(v) * unbias + f32(EPSILON)),
        m if abs(m) > f32(1e-30) else f32(0),
        v if v > f32(1e-30) else f32(0),
    )


@kernel
def adam_step(
    values: Array,
    gradient: Array,
    mean: Array,
    square: Array,
    step: float,  # counts from 1
    learning_rate: float,
    gradient_scale: float,
) -> None:
    rate, unbias = _unbiased(step, learning_rate)
    scale = f32(gradient_scale)
    for i in range(len(values)):
        descent, mean[i], square[i] = _moved(gradient[i] * scale, mean[i], square[i], rate, unbias)
        values[i] -= descent


@kernel
def factored_adam_step(
    values: Array,  # [rows, columns], as are the moments
    left: Array,  # [terms, rows]
    right: Array,  # [terms, columns]
    mean: Array,
    square: Array,
    below: Array,  # [terms or 0, columns] gains left @ values, as they were before the step
    first_row: int,
    end_row: int,
    step: float,
    learning_rate: float,
    gradient_scale: float,
) -> None:
    """For the gradient left.T @ right, of which only one row at a time ever exists."""
    rate, unbias = _unbiased(step, learning_rate)
    gradient = np.zeros(values.shape[1], f32)
    for row in range(np.uint64(first_row), np.uint64(end_row)):
        for term in range(len(left)):
            factor = left[term, row] * f32(gradient_scale)
            for i in range(len(gradient)):
                gradient[i] += factor * right[term, i]
        for term in range(len(below)):
            factor = left[term, row]
            for i in range(len(gradient)):
                below[term, i] += factor * values[row, i]
        for i in range(len(gradient)):
            moved = _moved(gradient[i], mean[row, i], square[row, i], rate, unbias)
            descent, mean[row, i], square[row, i] = moved
            values[row, i] -= descent
            gradient[i] = 0
