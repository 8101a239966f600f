"""Environment parameters from the game's side: a value is drawn each time it is read."""

from collections.abc import Mapping

import numpy as np

from tiltyard.settings.parameters import (
    ConstantSampler,
    GaussianSampler,
    MultiRangeSampler,
    Sampler,
    UniformSampler,
)
from tiltyard.specs import Array


class EnvironmentParameters:
    def __init__(self) -> None:
        self._samplers: dict[str, tuple[Sampler, np.random.Generator]] = {}

    def update(self, samplers: Mapping[str, Sampler]) -> None:
        """As in Unity, a sampler that is given again starts its sequence again."""
        for name, sampler in samplers.items():
            self._samplers[name] = sampler, np.random.default_rng(sampler.seed % 2**32)

    def draw(self, name: str, count: int, default: float, within: tuple[float, float]) -> Array:
        """Values are clipped `within` a range, since a Gaussian can give a negative mass."""
        if name not in self._samplers:
            return np.full(count, default, np.float64)
        return _sample(*self._samplers[name], count).clip(*within)


def _sample(sampler: Sampler, random: np.random.Generator, count: int) -> Array:
    match sampler:
        case ConstantSampler():
            return np.full(count, sampler.value)
        case UniformSampler():
            return random.uniform(sampler.min_value, sampler.max_value, count)
        case GaussianSampler():
            return sampler.mean + sampler.st_dev * random.standard_normal(count)
        case MultiRangeSampler():
            lows, highs = np.array(sampler.intervals).T
            lengths = highs - lows
            chances = lengths / lengths.sum() if lengths.any() else None
            chosen = random.choice(len(lows), count, p=chances)
            return random.uniform(lows[chosen], highs[chosen], count)
