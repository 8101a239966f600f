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
