"""An actor and a critic that make their gradient steps apart, on several threads.

Adam treats each parameter by itself, so neither network need wait for the other.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tiltyard.algorithms.algorithm import Minibatches, Part, observe
from tiltyard.algorithms.on_policy import B, M, OnPolicy, Scheduled
from tiltyard.algorithms.optim import CpuAdam
from tiltyard.fused.background import MOST_WORK_LEFT, BackgroundSteps
from tiltyard.fused.stack import joined
from tiltyard.fused.steps import PHASES_PER_STEP, Descent, descend, descent_of, pieces
from tiltyard.kernels.jit import kernel
from tiltyard.kernels.phases import Phases
from tiltyard.kernels.threads import ThreadPool
from tiltyard.networks.model import Model, span_of
from tiltyard.specs import Array

_WORK_AT_ONCE = 3 * 10**8  # weights x rows: some tens of milliseconds, between looks at Ctrl-C
_LEAST_SHARD_WORK, _LEAST_SHARD_ROWS = 5 * 10**5, 32


class DenseInputs(NamedTuple):
    """Those of some minibatches. A row is held once, although every epoch has it."""

    distinct: Array  # [*, features]
    places: Array  # [N] among them


class Steps:
    """One network's steps. `gradients` has a row for each shard, laid out as the parameters are."""

    def __init__(self, model: Model, network: nn.Module, gradients: Array, pool: ThreadPool):
        self._model, self._span = model, span_of(network)
        self._gradients, self._pool = gradients, pool

    @property
    def losses(self) -> list[float]:
        """Of each kind, the sum of the minibatches' absolute losses."""
        return list(np.abs(self._losses.sum(axis=1)).sum(axis=0))

    def start(self, threads: int) -> None:
        """Make all the steps on other threads."""
        self._phases.start(PHASES_PER_STEP * len(self._losses), threads)

    def finish(self, steps: int | None = None) -> None:
        """Return when so many steps are made, or all."""
        self._phases.finish(PHASES_PER_STEP * (steps or len(self._losses)))

    def differentiate(self) -> None:
        """In place of a single step, write its gradient into the model."""
        self._phases.finish(1)
        shards = self._gradients[: self._losses.shape[1], self._span]
        shards.sum(axis=0, out=self._model.flat.gradient.numpy()[self._span])

    def _begin(self, sequences: int, steps: int, now: Scheduled, kinds: int) -> Array:
        """For so many kinds of loss. Return where each step's shards begin among the sequences."""
        shards = min(len(self._gradients), sequences // steps)
        self.descent = descent_of(self._model, now.learning_rate, steps, shards)
        self._losses = np.zeros((steps, shards, kinds))
        return np.arange(steps * shards + 1) * sequences // (steps * shards)

    def _share_out(self, work: Callable[[Array, int, int], None]) -> None:
        self._phases = Phases(work, self._losses.shape[1], self._pool)


@kernel
def descend_share(
    descent: Descent, step: int, gradients: Array, start: int, end: int, shard: int
) -> None:
    """Sum the shards' gradients over one's share of these parameters, and move that share."""
    shards, size = len(gradients), end - start
    low, high = start + size * shard // shards, start + size * (shard + 1) // shards
    total = gradients[0][low:high]
    for other in range(1, shards):
        added = gradients[other][low:high]
        for i in range(len(total)):
            total[i] += added[i]
    descend(descent, step, gradients[0], low, high)


class LearnsApart(OnPolicy[M, B]):
    """It steps one by one as its other base does, unless it has called `_learn_apart`."""

    _apart: tuple[Steps, Steps] | None = None

    @abstractmethod
    def _prepare(self, starts: Array, steps: int, now: Scheduled) -> None:
        """Give both networks these minibatches, which have equally many sequences."""

    @property
    def _critic_cost(self) -> int:
        """How many times the actor's work the critic has with a row."""
        return 1

    def _shard_gradients(self) -> Array:
        size, weights = self._hyper.batch_size, span_of(self.model.actor).stop
        most = min(size * weights // _LEAST_SHARD_WORK, size // _LEAST_SHARD_ROWS)
        shards = max(min(self._setup.thread_pool.cores, most, self._sequences_per_batch), 1)
        return np.zeros((shards, len(self.model.flat.values)), np.float32)

    def _dense_inputs(self, starts: Array) -> DenseInputs:
        rows, places = np.unique(self.buffer.unroll(starts)[0], return_inverse=True)
        return DenseInputs(joined(observe(self.buffer.rows, rows, self._setup.normalizer)), places)

    @property
    def _is_tied(self) -> bool:
        """Other learners, or a limit on the whole gradient, tie the actor to the critic."""
        return self._setup.peers.size > 1 or self._hyper.max_grad_norm is not None

    def _learn_apart(self, actor: Steps, critic: Steps, shards: int) -> None:
        weights = span_of(self.model.actor).stop
        self._apart = actor, critic
        self._spare_cores = self._setup.thread_pool.cores - shards
        self.rows_at_once, self.rows_left = _WORK_AT_ONCE // weights, MOST_WORK_LEFT // weights

    @cached_property
    def _background(self) -> BackgroundSteps:
        return BackgroundSteps(self.model, self._setup.statistics)

    def _train(self, epochs: Iterator[Minibatches], now: Scheduled) -> Iterator[Part]:
        """Acting needs only the actor, so the critic's last steps are made while the game plays."""
        if self._apart is None:
            yield from super()._train(epochs, now)
            return
        actor, critic = self._apart
        background = self._setup.thread_pool.cores // 2  # the game needs cores too
        at_first = min(self._spare_cores, background)
        for piece in pieces(epochs, self.buffer, self.rows_left // self._critic_cost):
            self._background.finish()
            steps, rows = len(piece.counts), int(self.buffer.sequence[piece.starts].sum())
            self._prepare(piece.starts, steps, now)
            self._background.begin(critic.finish)
            self._background.then(partial(self._tally, actor, critic))
            critic.start(at_first)
            minibatches = piece.starts.reshape(steps, -1)
            at_once = max(self.rows_at_once * steps // rows, 1)
            for first in range(0, steps, at_once):
                last = min(first + at_once, steps)
                actor.finish(last)
                self.model.adam_steps.fill_(actor.descent.counts[last])
                if last == steps:
                    critic.start(background - at_first)
                yield from (Part(each, 1.0) for each in minibatches[first:last])
        if self._cloning or not background:  # cloning's optimiser goes over all the parameters
            self._background.finish()

    def update(self, step: int) -> Iterator[None]:
        self._background.finish()
        yield from super().update(step)

    def _report_losses(self, parts: int) -> None:
        self._background.then(partial(super()._report_losses, parts))

    def _tally(self, *networks: Steps) -> None:
        self.loss_sums += torch.tensor([loss for each in networks for loss in each.losses])
        assert isinstance(self.optimizer, CpuAdam)
        self.optimizer.skipped += max(network.descent.skipped for network in networks)
