"""A collector's own copy of a dense actor. It needs no torch, so collectors start quickly."""

import numpy as np

from tiltyard.backends.seam import Sequences
from tiltyard.kernels.dense import DenseStack, Layout, joined
from tiltyard.specs import Array


class FusedActor:
    def __init__(self, layout: Layout, size: int) -> None:
        self.weights: Array = np.zeros(size, np.float32)
        self._stack = DenseStack(self.weights, layout)

    def __call__(self, sequences: Sequences) -> tuple[Array, None]:
        return self._stack.forward(joined(sequences.observations)), None
