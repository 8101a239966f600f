"""Adam in one pass over the flat parameters."""

import math

from tiltyard.backends.models import Model
from tiltyard.kernels.adam import adam_step, squared_norm


class FusedAdam:
    def __init__(self, model: Model, max_norm: float | None) -> None:
        self._gradient = model.flat.gradient.numpy()
        self._values = model.flat.values.numpy()
        self._mean, self._square = model.adam_mean.numpy(), model.adam_square.numpy()
        self._steps = model.adam_steps.numpy()
        self._max_norm = max_norm or math.inf
        self._skipped = 0

    def step(self, learning_rate: float) -> None:
        norm = math.sqrt(squared_norm(self._gradient))
        if not math.isfinite(norm):
            self._skipped += 1
            return
        self._steps += 1
        adam_step(
            self._values,
            self._gradient,
            self._mean,
            self._square,
            float(self._steps),
            learning_rate,
            1 / max(norm / self._max_norm, 1.0),
        )

    def take_skipped(self) -> int:
        skipped, self._skipped = self._skipped, 0
        return skipped
