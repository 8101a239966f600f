"""POCA's buffer, in which each row points to its groupmates' rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from tiltyard.experience.buffer import Buffer
from tiltyard.experience.mates import NO_MATE, shifted, widened
from tiltyard.experience.rollout import INTERRUPTED, Rollout
from tiltyard.experience.rows import grown, whole
from tiltyard.specs import Array


class GroupBuffer(Buffer):
    _columns = (*Buffer._columns, "mates")

    def __init__(
        self, rows: np.dtype[Any], capacity: int, sequence_length: int, keeps_finals: bool
    ) -> None:
        super().__init__(rows, capacity, sequence_length, keeps_finals)
        self.context: Array = np.zeros(0, rows)
        self.mates: Array = np.zeros((capacity, 0), np.int64)  # in `context`, then NO_MATE
        self.critic_memory = np.tile(self.critic_memory, 2)  # the value's, then the baseline's
        self._context_rows = 0

    def add(self, rollout: Rollout) -> Array:
        # An agent that leaves is worth what its group goes on to earn.
        trajectories = rollout.trajectories.copy()
        trajectories["ending"][trajectories["leaves_group"]] = INTERRUPTED
        starts = super().add(replace(rollout, trajectories=trajectories))
        if rollout.mates:
            first, end = self._context_rows, self._context_rows + len(rollout.mates.context)
            if end > len(self.context):
                self.context = grown(self.context[:first], end * 3 // 2)
            whole(self.context)[first:end] = whole(rollout.mates.context)
            self._context_rows = end
        return starts

    def clear(self) -> None:
        super().clear()
        self.mates[: len(self)] = NO_MATE  # the rows that were kept will be sent again
        self._context_rows = 0

    def _store(self, places: Array, rollout: Rollout, chosen: Array) -> None:
        super()._store(places, rollout, chosen)
        self.mates[places] = NO_MATE
        if mates := rollout.mates:
            width = mates.places.shape[1]
            self.mates = widened(self.mates, width)
            self.mates[places, :width] = shifted(mates.places[chosen], self._context_rows)
            self.rows["group_reward"][places] += mates.rewards[chosen]
