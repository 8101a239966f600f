"""Sharing trajectories out among learners."""

import numpy as np

from tiltyard.experience.rollout import Rollout
from tiltyard.specs import Array


class Dealer:
    """Each trajectory goes to the learner that has had the fewest steps."""

    def __init__(self, learners: int, whole_episodes: bool) -> None:
        """`whole_episodes` keeps an episode with one learner, which holds its critic's memory."""
        self._dealt = [0] * learners
        self._whole_episodes = whole_episodes
        self._holders: dict[int, int] = {}  # by agent: who got its last trajectory

    def deal(self, rollout: Rollout) -> dict[int, Rollout]:
        """By rank, for those that get something."""
        if len(self._dealt) == 1:
            return {0: rollout}
        ranks, joined = [], []
        for agent, steps, continues in rollout.trajectories[
            ["agent", "steps", "continues"]
        ].tolist():
            holder = self._holders.get(agent) if continues else None
            if holder is None or not self._whole_episodes:
                self._holders[agent] = self._dealt.index(min(self._dealt))
            rank = self._holders[agent]
            self._dealt[rank] += steps
            ranks.append(rank)
            joined.append(rank == holder)
        trajectories: Array = rollout.trajectories.copy()
        trajectories["continues"] = joined  # another learner has no row to continue from
        dealt = Rollout(rollout.rows, trajectories, rollout.mates)
        return {rank: dealt.select(np.equal(ranks, rank)) for rank in sorted(set(ranks))}
