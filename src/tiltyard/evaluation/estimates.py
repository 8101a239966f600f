"""Means with their 95% intervals."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from tiltyard.specs import Array

_QUANTILE = 0.975


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # half the confidence interval; None from a single sample

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)


def estimate(values: ArrayLike, samples: Array | None = None) -> Estimate:
    """Student's interval. Values with one number in `samples` are one sample between them."""
    values = np.asarray(values, np.float64)
    mean = float(values.mean())
    deviations = values - mean if samples is None else np.bincount(samples, values - mean)
    count = len(deviations)
    if count == 1:
        return Estimate(mean, None)
    error = math.sqrt(deviations @ deviations * count / (count - 1)) / len(values)
    return Estimate(mean, float(stdtrit(count - 1, _QUANTILE)) * error)


def score_interval(wins: int, draws: int, losses: int) -> tuple[float, float]:
    """For the share of the points, where a draw is half a win (after Agresti and Coull, 1998).

    About two wins and two losses are added first. Otherwise a clean sweep would seem certain.
    """
    z = float(ndtri(_QUANTILE))
    points, counts = np.array([1, 0.5, 0]), np.array([wins + z**2 / 2, draws, losses + z**2 / 2])
    mean = float(np.average(points, weights=counts))
    margin = z * math.sqrt(np.average((points - mean) ** 2, weights=counts) / counts.sum())
    return max(mean - margin, 0.0), min(mean + margin, 1.0)
