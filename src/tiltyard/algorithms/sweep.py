"""Running a critic along stored trajectories."""

from collections.abc import Iterator

import numpy as np

from tiltyard.backends.seam import Critic, Sequences
from tiltyard.experience.buffer import NO_ROW, Buffer
from tiltyard.experience.rows import observations_of
from tiltyard.maths.normalizer import Normalizer
from tiltyard.specs import Array


def observe(buffer: Buffer, rows: Array, normalizer: Normalizer) -> list[Array]:
    """These rows' observations, as a network takes them."""
    return normalizer.apply([column[rows] for column in observations_of(buffer.rows)])


def sweep(
    buffer: Buffer, starts: Array, critic: Critic, normalizer: Normalizer, at_once: int
) -> Iterator[tuple[Array, Array]]:
    """Yield rows with their values, `at_once` sequences at a time.

    Without memory these are just the rows at `starts`. With it, each chain is followed to its
    end, and the critic's memory is stored wherever a sequence begins, so every agent has its own.
    """
    while len(starts):
        now, starts = starts[:at_once], starts[at_once:]
        rows, lengths = buffer.unroll(now)
        memory = None if lengths is None else buffer.critic_memory[now]
        observations = observe(buffer, rows, normalizer)
        values, memory = critic.values(Sequences(observations, memory, lengths))
        yield rows, values
        if lengths is not None and memory is not None:
            following = buffer.successor[rows[np.cumsum(lengths) - 1]]
            goes_on = following != NO_ROW
            buffer.critic_memory[following[goes_on]] = memory[goes_on]
            starts = np.concatenate([starts, following[goes_on]])
