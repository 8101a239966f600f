"""A buffer's content as rollouts again, which any number of learners of any capacity can take."""

from collections.abc import Iterator

import numpy as np

from tiltyard.experience.buffer import NO_ROW, Buffer
from tiltyard.experience.chains import chain_ends, walk
from tiltyard.experience.rollout import INTERRUPTED, TERMINAL, TRAJECTORY, Rollout
from tiltyard.experience.rows import whole

_PIECE_BYTES = 32 * 2**20


def unpack(buffer: Buffer) -> Iterator[Rollout]:
    """Each chain of rows as one trajectory, oldest first, in pieces that spare a whole copy."""
    successor = buffer.successor[: len(buffer)]
    is_first = (successor != NO_ROW) | buffer.closes[: len(buffer)]  # so far, every step
    is_first[successor[successor != NO_ROW]] = False
    firsts = np.flatnonzero(is_first)
    lengths, lasts = chain_ends(buffer.successor, firsts)
    order = np.argsort((lasts - buffer.oldest) % max(len(buffer), 1))
    pieces = np.cumsum(lengths[order]) * buffer.rows.itemsize // _PIECE_BYTES
    for chains in np.split(order, np.flatnonzero(np.diff(pieces)) + 1):
        if not len(chains):
            continue
        rows = walk(buffer.successor, firsts[chains], lengths[chains])
        # A true ending has no closing row in the buffer, and any row will do for it.
        is_terminal = buffer.closes[lasts[chains]]
        rows = np.insert(rows, np.cumsum(lengths[chains])[is_terminal], lasts[chains][is_terminal])
        trajectories = np.zeros(len(chains), TRAJECTORY)
        trajectories["agent"] = -1
        trajectories["steps"] = lengths[chains] + is_terminal - 1
        trajectories["ending"] = np.where(is_terminal, TERMINAL, INTERRUPTED)
        yield Rollout(whole(buffer.rows)[rows].view(buffer.rows.dtype), trajectories)
