"""Recording and storing groupmates, who may join and leave at any time."""

from dataclasses import replace
from typing import Any

import numpy as np

from tiltyard.experience.buffer import Buffer
from tiltyard.experience.recorder import Recorder
from tiltyard.experience.rollout import (
    INTERRUPTED,
    NO_MATE,
    Mates,
    Rollout,
    grown,
    mates_among,
    shifted,
    whole,
    widened,
)
from tiltyard.kernels.jit import kernel
from tiltyard.specs import Array


class GroupRecorder(Recorder):
    """A decision's mates are the latest decisions of the group's other living members. An
    ending's mates are the latest records of those that were alive with it."""

    def __init__(
        self, rows: np.dtype[Any], horizon: int, open_limit: int, collector: int, with_mates: bool
    ) -> None:
        """Without `with_mates`, it only marks the agents that leave a group."""
        super().__init__(rows, horizon, open_limit, collector)
        self._with_mates = with_mates
        self._mates: Array = np.zeros((0, 0), np.int64)  # by row
        self._mate_rewards: Array = np.zeros(0, np.float32)  # by row
        self._retired: list[Array] = []  # rows that have left, but that an open row may point to

    def _meet(self, slots: Array, places: Array, rewards: Array, endings: int) -> None:
        if not len(slots):
            return
        rows = self._rows.view(self.row_type)
        first = rows[places[0]]
        living = np.array(self._slots.living(int(first["env"]), int(first["team"])), np.int64)
        given = self._agents, living, slots, places, rows["group"], rewards, endings
        while width := meet(*given, self._with_mates, self._mates, self._mate_rewards):
            self._mates = widened(self._mates, width)

    def _mates_at(self, places: Array) -> Mates | None:
        if not self._with_mates:
            return None
        rows = self._rows.view(self.row_type)
        return mates_among(rows, self._mates[places], self._mate_rewards[places])

    def _give_back(self, places: Array) -> None:
        self._mates[places] = NO_MATE
        self._retired.append(places)

    def _make_room(self, count: int) -> None:
        retired = np.concatenate([np.empty(0, np.int64), *self._retired])
        is_needed = np.isin(retired, self._mates)
        self._retired = [retired[is_needed]]
        self._push_free(retired[~is_needed])
        # With little gained, the search would be repeated at every message.
        if self._free_count < max(count, len(self._rows) // 4):
            used = len(self._rows)
            super()._make_room(count)
            self._mates = grown(self._mates, len(self._rows))
            self._mates[used:] = NO_MATE
            self._mate_rewards = grown(self._mate_rewards, len(self._rows))


@kernel
def meet(
    agents: Array,
    living: Array,  # the slots of this game's and team's agents
    slots: Array,  # [N] each record's agent; the endings come first
    places: Array,  # [N] the row that holds each record
    groups: Array,  # by row
    rewards: Array,  # [N, 2] own and group
    endings: int,
    with_mates: bool,
    mates: Array,  # by row
    mate_rewards: Array,  # by row
) -> int:
    """Return 0. If `mates` is too narrow, return the width with which to call again."""
    # The members are this message's records, then the living agents that were silent in it.
    records = count = len(slots)
    table = np.empty((3, records + len(living)), np.int64)
    members, latest, member_groups = table[0], table[1], table[2]
    has_spoken = np.zeros(len(agents), np.bool_)
    for record in range(records):
        members[record], latest[record] = slots[record], places[record]
        has_spoken[slots[record]] = True
    for slot in living:
        if agents[slot]["open"] and not has_spoken[slot]:
            members[count], latest[count] = slot, agents[slot]["last"]
            count += 1
    for member in range(count):
        member_groups[member] = groups[latest[member]]

    earned, most = np.zeros(count, np.float32), 0
    for record in range(records):
        agent, place, found = agents[slots[record]], places[record], 0
        for member in range(count if member_groups[record] else 0):
            if member == record or member_groups[member] != member_groups[record]:
                continue
            if agent["open"]:
                earned[member] += rewards[record, 0]
            if agents[members[member]]["open"] if record < endings else member >= endings:
                agent["leaves_group"] |= record < endings <= member
                if found < mates.shape[1]:
                    mates[place, found] = latest[member]
                found += 1
        for unused in range(found, mates.shape[1]):
            mates[place, unused] = NO_MATE
        mate_rewards[place], most = 0, max(most, found)
    if with_mates and most > mates.shape[1]:
        return most
    for member in range(count):
        if agents[members[member]]["open"]:
            mate_rewards[agents[members[member]]["last"]] += earned[member]
    return 0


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
