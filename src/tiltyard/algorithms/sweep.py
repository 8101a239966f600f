"""Running a critic along stored trajectories."""

from collections.abc import Callable, Iterator

import numpy as np

from tiltyard.backends.seam import Critic, Sequences
from tiltyard.experience.buffer import NO_ROW, Buffer
from tiltyard.experience.rows import observations_of
from tiltyard.maths.normalizer import Normalizer
from tiltyard.specs import Array

# From rows, their sequences' memories and lengths, to estimates and the memories afterwards.
Estimator = Callable[[Array, Array | None, Array | None], tuple[Array, Array | None]]


def observe(rows: Array, places: Array, normalizer: Normalizer) -> list[Array]:
    """The observations at these places, as a network takes them."""
    return normalizer.apply([column[places] for column in observations_of(rows)])


def values_by(critic: Critic, buffer: Buffer, normalizer: Normalizer) -> Estimator:
    return lambda rows, memory, lengths: critic.values(
        Sequences(observe(buffer.rows, rows, normalizer), memory, lengths)
    )


def sweep(
    buffer: Buffer, starts: Array, estimate: Estimator, at_once: int
) -> Iterator[tuple[Array, Array]]:
    """Yield rows with their estimates, `at_once` sequences at a time.

    Without memory these are just the rows at `starts`. With it, each chain is followed to its
    end, and the critic's memory is stored wherever a sequence begins, so every agent has its own.
    """
    while len(starts):
        now, starts = starts[:at_once], starts[at_once:]
        rows, lengths = buffer.unroll(now)
        memory = None if lengths is None else buffer.critic_memory[now]
        values, memory = estimate(rows, memory, lengths)
        yield rows, values
        if lengths is not None and memory is not None:
            following = buffer.successor[rows[np.cumsum(lengths) - 1]]
            goes_on = following != NO_ROW
            buffer.critic_memory[following[goes_on]] = memory[goes_on]
            starts = np.concatenate([starts, following[goes_on]])
