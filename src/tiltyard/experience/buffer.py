"""A learner's experience: PPO's buffer and SAC's replay.

Each row has the index of its successor, which is always newer, so the oldest rows can be
overwritten without breaking a link. A row that closes a cut trajectory is stored once, and
becomes the first step of the agent's next trajectory.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tiltyard.experience.recorder import chain_ends, walk
from tiltyard.experience.rollout import (
    CUT,
    INTERRUPTED,
    TERMINAL,
    TRAJECTORY,
    Rollout,
    grown,
    whole,
)
from tiltyard.specs import Array

NO_ROW = -1
_PIECE_BYTES = 32 * 2**20


class Buffer:
    _columns: tuple[str, ...] = (
        "rows",
        "successor",
        "closes",
        "is_final",
        "sequence",
        "critic_memory",
    )

    def __init__(
        self, rows: np.dtype[Any], capacity: int, sequence_length: int, keeps_finals: bool = False
    ) -> None:
        """`keeps_finals` stores the observation after a true ending, which some rewards read."""
        # np.zeros takes memory from the system only as it is written to.
        self.rows: Array = np.zeros(capacity, rows)
        self.successor: Array = np.zeros(capacity, np.int64)  # or NO_ROW
        self.closes: Array = np.zeros(capacity, np.bool_)  # the last step of a trajectory
        self.is_final: Array = np.zeros(capacity, np.bool_)  # it follows a true ending
        self.sequence: Array = np.zeros(capacity, np.int64)  # steps in the sequence begun here
        self.critic_memory: Array = np.zeros((capacity, *rows["memory"].shape), np.float32)
        self._sequence_length = sequence_length
        self._keeps_finals = keeps_finals
        self.added: Array = np.zeros(0, np.int64)  # the steps of the last `add`, in its order
        self._written = self._forgotten = 0  # serial numbers
        self._waiting: dict[int, int] = {}  # by agent: the serial number of its closing row

    def __len__(self) -> int:
        return min(self._written, len(self.rows))

    @property
    def oldest(self) -> int:
        return (self._written - len(self)) % max(len(self), 1)

    @property
    def serials(self) -> range:
        """Of the rows that it holds. Rows are numbered as they come."""
        return range(max(self._written - len(self.rows), self._forgotten), self._written)

    @staticmethod
    def row_bytes(rows: np.dtype[Any]) -> int:
        return rows.itemsize + rows["memory"].itemsize + 18

    def make_room(self, rows: int) -> None:
        """Grow, so that this many more rows overwrite none."""
        if self._written + rows > len(self.rows):
            capacity = (self._written + rows) * 5 // 4
            for name in self._columns:
                setattr(self, name, grown(getattr(self, name)[: len(self)], capacity))

    def add(self, rollout: Rollout) -> Array:
        """Store the trajectories. Return the rows at which their chains begin."""
        capacity = len(self.rows)
        steps = rollout.trajectories["steps"]
        closing = rollout.closing_rows
        first = closing - steps
        before = self._written
        serials, heads = self._number(rollout, first, closing)

        position = np.arange(len(serials)) - np.repeat(first, steps + 1)
        remaining = np.repeat(steps, steps + 1) - position  # 0 on a closing row
        sequence = np.minimum(remaining, self._sequence_length)
        sequence[position % self._sequence_length != 0] = 0
        successor = np.roll(np.where(serials == NO_ROW, NO_ROW, serials % capacity), -1)
        successor[closing] = NO_ROW
        is_final = np.zeros(len(serials), np.bool_)
        is_final[closing] = rollout.trajectories["ending"] == TERMINAL

        # Closing rows go first: the step that continues from one then takes its place.
        fits = serials >= max(self._written - capacity, 0)
        for chosen in (fits & (remaining == 0), fits & (remaining > 0)):
            places = serials[chosen] % capacity
            self._store(places, rollout, chosen)
            self.is_final[places] = is_final[chosen]
            self.successor[places] = successor[chosen]
            self.closes[places] = remaining[chosen] == 1
            self.sequence[places] = sequence[chosen]
        self.added = serials[remaining > 0] % capacity
        beginnings: Array = serials[heads[fits[heads]]]
        self.critic_memory[beginnings[beginnings >= before] % capacity] = 0
        return beginnings % capacity

    def _store(self, places: Array, rollout: Rollout, chosen: Array) -> None:
        whole(self.rows)[places] = whole(rollout.rows)[chosen]

    def _number(self, rollout: Rollout, first: Array, closing: Array) -> tuple[Array, Array]:
        """Each row's serial number, or NO_ROW; and the first rows that follow none of these."""
        serials = np.empty(len(rollout.rows), np.int64)
        heads = []
        before = self._written
        oldest = max(before + len(serials) - len(self.rows), self._forgotten)
        fields = rollout.trajectories[["agent", "ending", "continues"]].tolist()
        for (agent, ending, continues), start, end in zip(
            fields, first.tolist(), closing.tolist(), strict=True
        ):
            shared = self._waiting.pop(agent, NO_ROW)
            joins = continues and shared >= oldest
            if not joins or shared < before:
                heads.append(start)
            serials[start], serials[end] = shared, NO_ROW
            low, high = start + joins, end + (ending != TERMINAL or self._keeps_finals)
            serials[low:high] = np.arange(self._written, self._written + high - low)
            self._written += high - low
            if ending == CUT:
                self._waiting[agent] = self._written - 1
        return serials, np.array(heads, np.int64)

    def clear(self) -> None:
        """Keep only the closing rows that a trajectory will continue from."""
        kept = np.array(list(self._waiting.values()), np.int64)
        for name in self._columns:
            column = getattr(self, name)
            column[: len(kept)] = column[kept]
        self._waiting = {agent: row for row, agent in enumerate(self._waiting)}
        self._written = len(kept)

    def forget_before(self, serial: int) -> None:
        """Those rows are neither sampled nor saved from now on."""
        places = np.arange(self.serials.start, serial) % len(self.rows)
        self.successor[places], self.closes[places], self.sequence[places] = NO_ROW, False, 0
        self._forgotten = max(self._forgotten, serial)

    def ends_truly(self, steps: Array) -> Array:
        """Whether each of these ends its episode, and not by an interruption."""
        successors = self.successor[steps]
        ends: Array = (successors == NO_ROW) | self.is_final[successors]
        return ends

    def chain_starts(self) -> Array:
        """The rows that follow no other."""
        successors = self.successor[: len(self)]
        is_first = np.ones(len(self), np.bool_)
        is_first[successors[successors != NO_ROW]] = False
        return np.flatnonzero(is_first)

    def steps(self) -> Array:
        """All rows but those that only close a trajectory."""
        return self.unroll(self.sequence_starts())[0]

    def sequence_starts(self) -> Array:
        return np.flatnonzero(self.sequence[: len(self)])

    def sample_starts(
        self, count: int, random: np.random.Generator, favours_recent: bool = False
    ) -> Array:
        """Draw sequences with replacement. There must be one.

        With `favours_recent`, the chance rises in a line from the oldest to the newest.
        """
        starts, held = np.empty(0, np.int64), self.serials
        while len(starts) < count:
            shape = 1 + favours_recent, 2 * count * self._sequence_length
            drawn = (random.integers(len(held), size=shape).max(axis=0) + held.start) % len(
                self.rows
            )
            starts = np.concatenate([starts, drawn[self.sequence[drawn] > 0]])
        return starts[:count]

    def steps_from(self, starts: Array, most: int) -> tuple[Array, Array]:
        """Up to `most` steps on from each of these, as [N, most], and how many there are.

        Where the episode ends or its sequel has not come yet, the last one is repeated.
        """
        steps, counts = np.empty((len(starts), most), np.int64), np.ones(len(starts), np.int64)
        steps[:, 0] = starts
        for ahead in range(1, most):
            following = self.successor[steps[:, ahead - 1]]
            goes_on = (following != NO_ROW) & (self.sequence[following] > 0)
            steps[:, ahead] = np.where(goes_on, following, steps[:, ahead - 1])
            counts += goes_on
        return steps, counts

    def unroll(self, starts: Array) -> tuple[Array, Array | None]:
        """The rows of these sequences, and their lengths, which are None without memory."""
        if not self.critic_memory.shape[1]:
            return starts, None
        lengths = np.maximum(self.sequence[starts], 1)  # a closing row stands alone
        return walk(self.successor, starts, lengths), lengths


def unpack(buffer: Buffer) -> Iterator[Rollout]:
    """Each chain of rows as one trajectory, oldest first, in pieces that spare a whole copy."""
    firsts = buffer.chain_starts()
    firsts = firsts[(buffer.successor[firsts] != NO_ROW) | buffer.closes[firsts]]  # steps only
    lengths, lasts = chain_ends(buffer.successor, firsts)
    order = np.argsort((lasts - buffer.oldest) % max(len(buffer), 1))
    pieces = np.cumsum(lengths[order]) * buffer.rows.itemsize // _PIECE_BYTES
    for chains in np.split(order, np.flatnonzero(np.diff(pieces)) + 1):
        if not len(chains):
            continue
        rows = walk(buffer.successor, firsts[chains], lengths[chains])
        # A true ending may have no closing row in the buffer, and then any row will do for it.
        lacks_row = buffer.closes[lasts[chains]]
        rows = np.insert(rows, np.cumsum(lengths[chains])[lacks_row], lasts[chains][lacks_row])
        trajectories = np.zeros(len(chains), TRAJECTORY)
        trajectories["agent"] = -1
        trajectories["steps"] = lengths[chains] + lacks_row - 1
        is_terminal = lacks_row | buffer.is_final[lasts[chains]]
        trajectories["ending"] = np.where(is_terminal, TERMINAL, INTERRUPTED)
        yield Rollout(whole(buffer.rows)[rows].view(buffer.rows.dtype), trajectories)
