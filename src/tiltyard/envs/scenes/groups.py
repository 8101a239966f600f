"""Scenes in which each arena holds a group, whose members may leave one by one."""

from abc import abstractmethod

import numpy as np

from tiltyard.envs.scenes.scene import Scene
from tiltyard.specs import Array
from tiltyard.steps import Actions, Step


class GroupScene(Scene):
    """A member that finishes before the rest is like an agent that Unity disables.

    It sends one ending, hears no more of the group's reward, and comes back under a new id when
    the whole arena starts again. `_advance` gets an action for every row, and zeros for the absent.
    """

    def reset(self) -> Step:
        self._present = np.ones(self._agents, bool)
        step = super().reset()
        step.group_ids = self._group_of(np.arange(self._agents))
        return step

    def step(self, actions: Actions) -> Step:
        acted = self._present.copy()
        rewards, finished = self._advance(Actions(*(_spread(part, acted) for part in actions)))
        group_rewards = self._group_rewards().repeat(self.arena_size)
        self._ages += 1
        self._present &= ~finished
        last_views = self._observe()  # those whom the limit cuts short still see one another
        self._present &= self._ages < self.step_limit
        over = (acted & ~self._present).nonzero()[0]
        ended_ids = self._ids[over]

        emptied = ~self._present.reshape(-1, self.arena_size).any(axis=1).repeat(self.arena_size)
        if emptied.any():
            if not self._options.fresh_ids:
                self._renumber((emptied & ~acted).nonzero()[0])
            self._present |= emptied
            self._start_episodes(emptied.nonzero()[0])
        views = self._observe() if emptied.any() else last_views

        deciding = self._present.nonzero()[0]
        rows = np.concatenate((over, deciding))
        has_acted = np.concatenate((acted[over], ~emptied[deciding]))
        return Step(
            spec=self.spec,
            endings=len(over),
            agent_ids=np.concatenate((ended_ids, self._ids[deciding])),
            observations=tuple(
                np.concatenate((last[over], current[deciding]))
                for last, current in zip(last_views, views, strict=True)
            ),
            rewards=(rewards[rows] * has_acted).astype(np.float32),
            interrupted=~finished[over],
            allowed=self._allowed()[deciding],
            group_ids=self._group_of(rows),
            group_rewards=(group_rewards[rows] * has_acted).astype(np.float32),
        )

    def _group_of(self, agents: Array) -> Array:
        return np.asarray(1 + agents // self.arena_size, np.int32)

    @abstractmethod
    def _group_rewards(self) -> Array:
        """What each arena's group earned in the last `_advance`."""


def _spread(values: Array, present: Array) -> Array:
    spread = np.zeros((len(present), values.shape[1]), values.dtype)
    spread[present] = values
    return spread
