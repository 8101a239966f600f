"""A collector's own copy of a dense actor. It needs no torch, so collectors start quickly."""

import numpy as np

from tiltyard.backends.seam import Sequences
from tiltyard.kernels.dense import Layout, joined
from tiltyard.kernels.recurrent import Stack, make_stack
from tiltyard.specs import Array


class FusedActor:
    def __init__(self, layout: Layout, size: int) -> None:
        self._weights: Array = np.zeros(size, np.float32)
        self._stack = make_stack(self._weights, layout)

    def load(self, weights: Array) -> None:
        self._weights[:] = weights

    def __call__(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return evaluate(self._stack, sequences)


def evaluate(stack: Stack, sequences: Sequences) -> tuple[Array, Array | None]:
    observations, memory, lengths = sequences
    return stack.forward(joined(observations), memory, lengths), stack.memory
