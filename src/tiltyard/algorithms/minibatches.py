"""Minibatches whose sequences are spread over the learners' buffers."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tiltyard.backends.models import Model
from tiltyard.backends.peers import Peers
from tiltyard.experience.buffer import Buffer
from tiltyard.specs import Array


class Minibatches(NamedTuple):
    """This learner's parts of some minibatches. A part may be empty."""

    starts: Array  # the first rows of its sequences, one minibatch after another
    counts: Array  # [minibatches] how many of those each one has


def shuffled(buffer: Buffer, size: int, peers: Peers, random: np.random.Generator) -> Minibatches:
    """One epoch over all buffers, without the remainder. `random` is the same in every learner."""
    starts = buffer.sequence_starts()
    held = _from_each(peers, len(starts))
    order = random.permutation(held.sum()) - held[: peers.rank].sum()
    order = order[: len(order) // size * size].reshape(-1, size)
    ours = (order >= 0) & (order < len(starts))
    return Minibatches(starts[order[ours]], ours.sum(axis=1))


def sampled(
    buffer: Buffer,
    size: int,
    minibatches: int,
    peers: Peers,
    random: np.random.Generator,  # the same in every learner
    own_random: np.random.Generator,
) -> Minibatches:
    """Drawn with replacement, from each buffer in proportion to its rows."""
    held = _from_each(peers, len(buffer))
    counts = random.multinomial(size, held / held.sum(), minibatches)[:, peers.rank]
    return Minibatches(buffer.sample_starts(int(counts.sum()), own_random), counts)


def whole_gradients(
    minibatches: Minibatches,
    buffer: Buffer,
    model: Model,
    peers: Peers,
    differentiate: Callable[[Array], None],
) -> Iterator[bool]:
    """Leave each whole minibatch's gradient in the model. Yields whether we had a part in it."""
    starts, counts = minibatches
    edges = np.concatenate([[0], np.cumsum(counts)])
    rows = np.diff(np.concatenate([[0], np.cumsum(buffer.sequence[starts])])[edges])
    for index, share in enumerate((rows / peers.total(rows)).tolist()):
        if share:
            differentiate(starts[edges[index] : edges[index + 1]])
        else:
            model.flat.gradient.zero_()
        peers.combine(model.flat.gradient, share)
        yield share > 0


def global_means(sums: Iterable[float], count: int, peers: Peers) -> Array:
    """All learners' sums over all their counts."""
    totals = peers.total(np.array([*sums, count]))
    means: Array = totals[:-1] / totals[-1]
    return means


def _from_each(peers: Peers, count: int) -> Array:
    counts = np.zeros(peers.size, np.int64)
    counts[peers.rank] = count
    return peers.total(counts)
