"""Adam on the CPU, in one pass over the flat parameters."""

import math
from functools import partial
from itertools import pairwise

from tiltyard.backends.lanes import Lanes
from tiltyard.backends.models import Model
from tiltyard.kernels.adam import adam_step, squared_norm

_WORK_PER_PARAMETER = 16  # it waits on memory for about as long as this many multiply-adds take


class FusedAdam:
    def __init__(self, model: Model, max_norm: float | None, lanes: Lanes) -> None:
        flat = (model.flat.values, model.flat.gradient, model.adam_mean, model.adam_square)
        values, gradient, mean, square = (whole.numpy() for whole in flat)
        size = len(values)
        self._work = _WORK_PER_PARAMETER * size
        count = lanes.count_for(self._work)
        self._parts = [
            (values[start:end], gradient[start:end], mean[start:end], square[start:end])
            for start, end in pairwise(size * index // count for index in range(count + 1))
        ]
        self._norms = [partial(squared_norm, part[1]) for part in self._parts]
        self._lanes = lanes
        self._steps = model.adam_steps.numpy()
        self._max_norm = max_norm or math.inf
        self._skipped = 0

    def step(self, learning_rate: float) -> None:
        norm = math.sqrt(sum(self._lanes.run(self._norms, self._work)))
        if not math.isfinite(norm):
            self._skipped += 1
            return
        self._steps += 1
        shared = (float(self._steps), learning_rate, 1 / max(norm / self._max_norm, 1.0))
        self._lanes.run([partial(adam_step, *part, *shared) for part in self._parts], self._work)

    def take_skipped(self) -> int:
        skipped, self._skipped = self._skipped, 0
        return skipped
