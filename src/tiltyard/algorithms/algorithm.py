"""What every algorithm is given, what it offers, and the minibatches that its learners share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tiltyard.algorithms.optim import CpuAdam, Optimizer, TorchAdam
from tiltyard.algorithms.registry import Schedule
from tiltyard.experience.buffer import NO_ROW, Buffer
from tiltyard.experience.rollout import Rollout, observations_of, row_type
from tiltyard.kernels.normalizer import Normalizer
from tiltyard.kernels.threads import ThreadPool
from tiltyard.metrics.statistics import Statistics
from tiltyard.networks.model import Model, Trainable
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.specs import Array, BehaviorSpec, Sequences

FINAL_LEARNING_RATE = 1e-10
# From rows, their sequences' memories and lengths, to estimates and the memories afterwards.
Estimator = Callable[[Array, Array | None, Array | None], tuple[Array, Array | None]]


class Peers(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce_sum(self, numbers: Array) -> Array:
        """The sum over all learners."""

    def all_reduce_gradient(self, gradient: Tensor, share: float) -> None:
        """Replace it by the sum of every learner's gradient times its share of the rows."""


class Alone:
    rank = 0
    size = 1

    def all_reduce_sum(self, numbers: Array) -> Array:
        return numbers

    def all_reduce_gradient(self, gradient: Tensor, share: float) -> None:
        """The gradient is whole already."""


@dataclass
class Setup:
    spec: BehaviorSpec
    settings: BehaviorSettings  # its hyperparameters may be replaced between updates
    device: torch.device
    thread_pool: ThreadPool
    normalizer: Normalizer
    statistics: Statistics
    peers: Peers
    random: np.random.Generator  # the same in every learner
    own_random: np.random.Generator
    first_step: int  # above 0 on a resume
    demonstrations: Mapping[str, Rollout]  # by demo_path; none if nothing will be learned
    warm_steps: int = 0  # played before this start, yet counted towards buffer_init_steps

    @property
    def buffer_rows(self) -> int:
        """Of this learner's buffer."""
        return self.settings.hyperparameters.buffer_rows(self.settings.max_steps) // self.peers.size

    def optimizer(self, model: Trainable, max_norm: float | None = None) -> Optimizer:
        if self.device.type == "cpu":
            return CpuAdam(model, max_norm, self.thread_pool)
        return TorchAdam(model, max_norm)

    def expert(self, demo_path: str, sequence_length: int) -> Buffer:
        """The recorded steps, whose continuous actions are on Unity's scale."""
        rollout = self.demonstrations.get(demo_path)
        rows = row_type(self.spec, self.settings.network_settings)
        buffer = Buffer(rows, len(rollout.rows) if rollout else 0, sequence_length)
        if rollout:
            buffer.add(rollout)
        return buffer

    def torch_generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(int(self.random.integers(2**62)))

    def progress(self, step: int) -> float:
        return step / max(self.settings.max_steps, 1)


class Algorithm(Protocol):
    @property
    def model(self) -> Model: ...

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def buffer(self) -> Buffer: ...

    def count(self, rollout: Rollout) -> None:
        """Note experience that some learner has been given. Only the chief does."""

    def absorb(self, rollout: Rollout) -> None:
        """Store this learner's share."""

    def drop_on_policy_data(self) -> None:
        """The weights were replaced: drop what only the old ones could learn from."""

    def start_lesson(self) -> None:
        """The game's parameters have changed."""

    def steps_until_update(self, step: int) -> int:
        """Zero or less when an update is due, by what was counted."""

    def update(self, step: int) -> Iterator[None]:
        """Yields once when it is prepared, then once for each gradient step.

        A run that is ending may abandon it at any yield.
        """


def scheduled(schedule: Schedule, first: float, final: float, progress: float) -> float:
    """`progress` is step / max_steps."""
    if schedule is Schedule.CONSTANT:
        return first
    return final + (first - final) * (1 - min(progress, 1.0))


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).square().mean()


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
    buffer: Buffer, size: int, minibatches: int, setup: Setup, favours_recent: bool
) -> Minibatches:
    """Drawn with replacement, from each buffer in proportion to its rows."""
    held = _from_each(setup.peers, len(buffer.serials))
    counts = setup.random.multinomial(size, held / held.sum(), minibatches)[:, setup.peers.rank]
    starts = buffer.sample_starts(int(counts.sum()), setup.own_random, favours_recent)
    return Minibatches(starts, counts)


def parts_of(minibatches: Minibatches, buffer: Buffer, peers: Peers) -> Iterator[Part]:
    starts, counts = minibatches
    edges = np.concatenate([[0], np.cumsum(counts)])
    rows = np.diff(np.concatenate([[0], np.cumsum(buffer.sequence[starts])])[edges])
    for index, share in enumerate((rows / peers.all_reduce_sum(rows)).tolist()):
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
            peers.all_reduce_gradient(model.flat.gradient, part.share)
        yield part


def global_means(sums: Iterable[float], count: int, peers: Peers) -> Array:
    """All learners' sums over all their counts."""
    totals = peers.all_reduce_sum(np.array([*sums, count]))
    means: Array = totals[:-1] / totals[-1]
    return means


def _from_each(peers: Peers, count: int) -> Array:
    counts = np.zeros(peers.size, np.int64)
    counts[peers.rank] = count
    return peers.all_reduce_sum(counts)


def observe(rows: Array, places: Array, normalizer: Normalizer) -> list[Array]:
    """The observations at these places, as a network takes them."""
    return normalizer.apply([column[places] for column in observations_of(rows)])


def value_estimator(
    values: Callable[[Sequences], tuple[Array, Array | None]],
    buffer: Buffer,
    normalizer: Normalizer,
) -> Estimator:
    return lambda rows, memory, lengths: values(
        Sequences(observe(buffer.rows, rows, normalizer), memory, lengths)
    )


def compute_values(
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
