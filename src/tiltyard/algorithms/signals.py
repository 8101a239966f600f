"""A behaviour's reward streams, each with its own discount and value."""

import numpy as np

from tiltyard.settings.rewards import RewardSignals
from tiltyard.specs import Array


class Signals:
    def __init__(self, settings: RewardSignals) -> None:
        self.names = list(settings.in_use)
        self.gammas: Array = np.array([s.gamma for s in settings.in_use.values()], np.float32)
        self._strengths = np.array([s.strength for s in settings.in_use.values()], np.float32)

    def rewards(self, rows: Array, places: Array | slice) -> Array:
        """[N, signals], scaled by their strengths."""
        extrinsic = rows["reward"][places] + rows["group_reward"][places]
        rewards: Array = extrinsic[:, None] * self._strengths
        return rewards
