"""Parameters with a `resampling_interval`: the trainer draws them, where the game usually would."""

import math
from collections.abc import Mapping

from tiltyard.envs.scenes.sampling import EnvironmentParameters
from tiltyard.settings.parameters import (
    ConstantSampler,
    ParameterSettings,
    ParameterValue,
    samplers_among,
)


class Resampler:
    def __init__(self, parameters: Mapping[str, ParameterSettings]) -> None:
        self._intervals = {
            name: parameter.resampling_interval
            for name, parameter in parameters.items()
            if parameter.resampling_interval
        }
        self._source = EnvironmentParameters()
        self._game_steps = 0
        self.values: dict[str, ConstantSampler] = {}

    def follow(self, lessons: Mapping[str, ParameterValue]) -> None:
        """Take the values of lessons that begin."""
        for name in lessons:
            self.values.pop(name, None)
        samplers = {n: s for n, s in samplers_among(lessons).items() if n in self._intervals}
        self._source.update(samplers)
        for name in samplers:
            self._draw(name)

    def advance(self, game_steps: int) -> bool:
        """Whether an interval has ended since the last call."""
        before, self._game_steps = self._game_steps, game_steps
        due = [
            n
            for n in self.values
            if game_steps // self._intervals[n] > before // self._intervals[n]
        ]
        for name in due:
            self._draw(name)
        return bool(due)

    def _draw(self, name: str) -> None:
        [value] = self._source.draw(name, 1, default=0.0, within=(-math.inf, math.inf))
        self.values[name] = ConstantSampler(value=float(value))
