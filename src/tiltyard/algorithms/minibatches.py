"""Minibatches whose sequences are spread over the learners' buffers."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tiltyard.backends.models import Trainable
from tiltyard.backends.peers import Peers
from tiltyard.experience.buffer import Buffer
from tiltyard.specs import Array


class Minibatches(NamedTuple):
    """This learner's parts of some minibatches. A part may be empty."""

    starts: Array  # the first rows of its sequences, one minibatch after another
    counts: Array  # [minibatches] how many of those each one has


class Part(NamedTuple):
    """This learner's part of one minibatch."""

    starts: Array
    share: float  # of all its rows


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


def parts_of(minibatches: Minibatches, buffer: Buffer, peers: Peers) -> Iterator[Part]:
    starts, counts = minibatches
    edges = np.concatenate([[0], np.cumsum(counts)])
    rows = np.diff(np.concatenate([[0], np.cumsum(buffer.sequence[starts])])[edges])
    for index, share in enumerate((rows / peers.total(rows)).tolist()):
        yield Part(starts[edges[index] : edges[index + 1]], share)


def whole_gradients(
    minibatches: Minibatches,
    buffer: Buffer,
    model: Trainable,
    peers: Peers,
    differentiate: Callable[[Array], None],
) -> Iterator[Part]:
    """Leave each whole minibatch's gradient in the model."""
    for part in parts_of(minibatches, buffer, peers):
        if part.share:
            differentiate(part.starts)
        else:
            model.flat.gradient.zero_()
        if peers.size > 1:
            peers.combine(model.flat.gradient, part.share)
        yield part


def global_means(sums: Iterable[float], count: int, peers: Peers) -> Array:
    """All learners' sums over all their counts."""
    totals = peers.total(np.array([*sums, count]))
    means: Array = totals[:-1] / totals[-1]
    return means


def _from_each(peers: Peers, count: int) -> Array:
    counts = np.zeros(peers.size, np.int64)
    counts[peers.rank] = count
    return peers.total(counts)
