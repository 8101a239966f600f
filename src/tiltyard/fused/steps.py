"""Many gradient steps in one kernel. Each is two phases: its gradient, and then Adam."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from tiltyard.algorithms.algorithm import Minibatches
from tiltyard.algorithms.optim import adam_step
from tiltyard.experience.buffer import Buffer
from tiltyard.kernels.jit import kernel
from tiltyard.networks.model import Trainable
from tiltyard.specs import Array

PHASES_PER_STEP = 2
_BYTES_AT_ONCE = 2**26  # of the rows that are copied for a kernel
_DRAWN_AT_ONCE = 4096  # minibatches. Drawing all of a long update would keep Ctrl-C waiting


class Descent(NamedTuple):
    """What Adam needs for some steps in a row."""

    values: Array
    mean: Array
    square: Array
    learning_rate: float
    norms: Array  # [tasks] squared, of each task's part of the latest gradient
    counts: Array  # [1 + steps] Adam's count before each, which a skipped step leaves as it is

    @property
    def skipped(self) -> int:
        return len(self.counts) - 1 - int(self.counts[-1] - self.counts[0])


def descent_of(model: Trainable, learning_rate: float, steps: int, tasks: int) -> Descent:
    values, mean, square = (
        flat.numpy() for flat in (model.flat.values, model.adam_mean, model.adam_square)
    )
    counts = np.full(1 + steps, float(model.adam_steps))
    return Descent(values, mean, square, float(learning_rate), np.zeros(tasks), counts)


def pieces(draws: Iterable[Minibatches], buffer: Buffer, most_rows: int) -> Iterator[Minibatches]:
    """A lone learner's minibatches, as many at a time as have at most so many rows.

    The short piece comes first, since the last one is worked on while the game plays.
    """
    most_rows = min(most_rows, _BYTES_AT_ONCE // buffer.rows.itemsize)
    minibatches = (
        minibatch
        for starts, counts in draws
        for minibatch in starts.reshape(len(counts), int(counts.max(initial=0)))
    )
    while len(drawn := np.array(list(islice(minibatches, _DRAWN_AT_ONCE)))):
        steps = max(most_rows // int(buffer.sequence[drawn].sum(axis=1).max()), 1)
        for end in reversed(range(len(drawn), 0, -steps)):
            piece = drawn[max(end - steps, 0) : end]
            yield Minibatches(piece.ravel(), np.full(len(piece), piece.shape[1]))


def row_edges(sequence_edges: Array, lengths: Array | None) -> Array:
    """Where these sequences begin among the rows."""
    return sequence_edges if lengths is None else np.cumsum(np.append(0, lengths))[sequence_edges]


@kernel
def descend(descent: Descent, step: int, gradient: Array, start: int, end: int) -> None:
    """Move these parameters, unless some part of the gradient is not finite."""
    values, mean, square, rate, norms, counts = descent
    total = 0.0
    for norm in norms:
        total += norm
    counts[step + 1] = count = counts[step] + math.isfinite(total)  # every task writes the same
    if math.isfinite(total):
        own = slice(start, end)
        adam_step(values[own], gradient[own], mean[own], square[own], count, rate, 1.0)
