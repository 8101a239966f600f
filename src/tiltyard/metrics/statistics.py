"""One behaviour's values since its last summary, held in constant memory."""

import math
from collections.abc import Callable

import numpy as np

from tiltyard.specs import Aggregation, Array

# TensorBoard's customary buckets: each is a tenth wider than the last, from 1e-12 to 1e20.
_POSITIVE_EDGES = 1e-12 * 1.1 ** np.arange(774)
BUCKET_EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], [0.0], _POSITIVE_EDGES])

# A call to numpy costs as much as a hundred appends, so values wait in a list until this many.
_FOLD_AT = 2048


class Tally:
    """The moments of one tag's values, and their histogram if the aggregation asks for one."""

    def __init__(self, aggregation: Aggregation) -> None:
        self.aggregation = aggregation
        self.waiting: list[float] = []
        self.count = 0
        self.sum = 0.0
        self.min = math.inf
        self.max = -math.inf
        self.buckets: Array | None = None  # bucket i holds the values just below BUCKET_EDGES[i]
        self._squared_deviations = 0.0

    @property
    def mean(self) -> float:
        return self.sum / self.count

    @property
    def std(self) -> float:
        return math.sqrt(self._squared_deviations / self.count)

    @property
    def value(self) -> float:
        """The one number that a summary shows."""
        return self.sum if self.aggregation == Aggregation.SUM else self.mean

    def fold(self) -> None:
        """Take in the waiting values, merging variances as Chan et al. (1979) do."""
        if not self.waiting:
            return
        values, self.waiting = np.array(self.waiting, dtype=np.float64), []
        with np.errstate(all="ignore"):  # a game may send NaN or infinity
            total = float(values.sum())
            self._squared_deviations += float(values.var()) * len(values)
        if self.count:
            shift = total / len(values) - self.mean
            weight = self.count * len(values) / (self.count + len(values))
            self._squared_deviations += shift * shift * weight
        self.count += len(values)
        self.sum += total
        self.min = min(self.min, float(values.min()))
        self.max = max(self.max, float(values.max()))
        if self.aggregation == Aggregation.HISTOGRAM:
            indices = np.searchsorted(BUCKET_EDGES[:-1], values, side="right")
            counts = np.bincount(indices, minlength=len(BUCKET_EDGES))
            self.buckets = counts if self.buckets is None else self.buckets + counts


class Statistics:
    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = {}
        self.before_drain: Callable[[], None] = lambda: None  # adds what is still being worked out

    def add(
        self, tag: str, values: float | Array, aggregation: Aggregation = Aggregation.AVERAGE
    ) -> None:
        """Count one value, or each element of an array. A tag's latest aggregation holds."""
        numbers = values.ravel().tolist() if isinstance(values, np.ndarray) else [float(values)]
        if not numbers:
            return
        tally = self._tallies.get(tag)
        if aggregation == Aggregation.MOST_RECENT:
            tally, numbers = None, numbers[-1:]
        if tally is None:
            tally = self._tallies[tag] = Tally(aggregation)
        tally.aggregation = aggregation
        tally.waiting += numbers
        if len(tally.waiting) >= _FOLD_AT:
            tally.fold()

    def drain(self) -> dict[str, Tally]:
        """Every tag that got a value since the last drain."""
        self.before_drain()
        tallies, self._tallies = self._tallies, {}
        for tally in tallies.values():
            tally.fold()
        return tallies
