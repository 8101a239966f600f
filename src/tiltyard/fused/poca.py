"""POCA's arithmetic without autograd. `algorithms.poca` is the reference."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tiltyard.algorithms.algorithm import Setup, observe
from tiltyard.algorithms.on_policy import Scheduled
from tiltyard.algorithms.optim import squared_norm
from tiltyard.algorithms.poca import POCA, POCAModel
from tiltyard.experience.groups import GroupBuffer
from tiltyard.fused.apart import LearnsApart, Steps, descend_share
from tiltyard.fused.conv_net import layout_of, places_of
from tiltyard.fused.group_critic import Groups, Trace, backward, forward, make_trace
from tiltyard.fused.ppo_losses import value_gradient
from tiltyard.fused.ppo_steps import NetworkSteps
from tiltyard.fused.stack import joined
from tiltyard.fused.steps import PHASES_PER_STEP, Descent
from tiltyard.kernels.jit import kernel, part_of_kernel
from tiltyard.kernels.phases import next_task, task_done
from tiltyard.kernels.threads import PerThread, ThreadPool
from tiltyard.networks.model import span_of
from tiltyard.specs import Array


class _Targets(NamedTuple):
    returns: Array  # [N, signals]
    baselines: Array  # [N, signals] before the update
    epsilon: float


class _CriticSteps(Steps):
    def __init__(self, model: POCAModel, gradients: Array, pool: ThreadPool) -> None:
        super().__init__(model, model.critic, gradients, pool)
        linears = [each for each in model.critic.modules() if isinstance(each, torch.nn.Linear)]
        self._maps = places_of([(each.weight, each.bias) for each in linears])
        self._values = model.flat.values.numpy()
        self._activation = layout_of(model.actor).activation  # the critic's layers have it too
        self._traces = PerThread(partial(make_trace, self._maps, 1, 1))

    def estimate(self, groups: Groups, rows: slice) -> Array:
        """[rows, 2, signals]"""
        groups = groups._replace(own=groups.own[rows], mates=groups.mates[rows])
        trace = self._trace(*groups.mates.shape)
        estimates = forward(self._values, self._maps, self._activation, groups, trace)
        return np.stack(np.split(estimates, 2), axis=1)

    def prepare(self, groups: Groups, targets: _Targets, steps: int, now: Scheduled) -> None:
        edges = self._begin(len(groups.own), steps, now, kinds=2)
        room = int(np.diff(edges).max()), groups.mates.shape[1]
        given = groups, targets, edges, self.descent, self._gradients, self._losses
        self._share_out(
            lambda *turn: _train(self._maps, self._activation, self._trace(*room), *given, *turn)
        )

    def _trace(self, rows: int, mates: int) -> Trace:
        """This thread's, with room for so many."""
        trace = self._traces.value
        room = len(trace.pooled) // 2, trace.attention.shape[2]
        if rows > room[0] or 1 + mates > room[1]:
            self._traces.value = make_trace(self._maps, max(rows, room[0]), max(1 + mates, room[1]))
        return self._traces.value


class FusedPOCA(LearnsApart[POCAModel, GroupBuffer], POCA):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model, gradients = self.model, self._shard_gradients()
        self._actor = NetworkSteps(model, model.actor, gradients, setup.thread_pool)
        self._critic = _CriticSteps(model, gradients, setup.thread_pool)
        if not self._is_tied:
            self._learn_apart(self._actor, self._critic, len(gradients))

    @property
    def _critic_cost(self) -> int:
        """Most of its weights meet each member of a row's two sets."""
        members, actor = 2 * (1 + self.buffer.mates.shape[1]), span_of(self.model.actor).stop
        return max(members * (len(self.model.flat.values) - actor) // actor, 1)

    def _prepare(self, starts: Array, steps: int, now: Scheduled) -> None:
        batch, inputs = self._batch(starts, observes=False), self._dense_inputs(starts)
        self._actor.prepare(batch, inputs, steps, now)
        targets = _Targets(batch.returns, self._baselines[starts], float(now.epsilon))
        groups = self._groups(starts, inputs.distinct[inputs.places])
        self._critic.prepare(groups, targets, steps, now)

    def _differentiate(self, starts: Array, now: Scheduled) -> None:
        self._prepare(starts, 1, now)
        self._actor.differentiate()
        self._critic.differentiate()
        self.loss_sums += torch.tensor([*self._actor.losses, *self._critic.losses])

    def _values_and_baselines(
        self, rows: Array, memory: Array | None, lengths: Array | None
    ) -> tuple[Array, Array | None]:
        threads = self._setup.thread_pool
        groups = self._groups(rows, joined(observe(self.buffer.rows, rows, self._setup.normalizer)))
        work = len(rows) * len(self.model.flat.values)
        estimate = partial(self._critic.estimate, groups)
        return np.concatenate(threads.over_rows(estimate, len(rows), work, threads.cores)), None

    def _groups(self, rows: Array, own: Array) -> Groups:
        observations, actions, places = self._mates_of(rows)
        largest = float(self.model.critic.largest_group)
        return Groups(own, joined([*observations, actions]), places, largest)


@kernel
def _train(
    maps: Array,
    activation: int,
    trace: Trace,
    groups: Groups,
    targets: _Targets,
    edges: Array,  # [1 + steps * shards] among the rows
    descent: Descent,
    gradients: Array,
    losses: Array,
    progress: Array,
    end: int,
    thread: int,
) -> None:
    shards, values = losses.shape[1], descent.values
    start, stop = maps[0, 0], maps[-1, 1] + maps[-1, 3]
    while True:
        phase, shard = next_task(progress, end, thread)
        if phase < 0:
            return
        step = phase // PHASES_PER_STEP
        if phase % PHASES_PER_STEP == 0:
            rows = slice(edges[step * shards + shard], edges[step * shards + shard + 1])
            part = Groups(groups.own[rows], groups.theirs, groups.mates[rows], groups.largest)
            estimates = forward(values, maps, activation, part, trace)
            weight = 1 / (edges[shards] * estimates.shape[1])
            delta = _loss_gradient(estimates, targets, rows, weight, losses[step, shard])
            backward(values, maps, trace, delta, gradients[shard])
            descent.norms[shard] = squared_norm(gradients[shard][start:stop])
        else:
            descend_share(descent, step, gradients[:shards], start, stop, shard)
        task_done(progress)


@part_of_kernel
def _loss_gradient(
    estimates: Array, targets: _Targets, rows: slice, weight: float, losses: Array
) -> Array:
    """Of half the values' squared error, and a quarter of the baselines' clipped one."""
    returns, old, epsilon = targets.returns[rows], targets.baselines[rows], targets.epsilon
    count, delta = len(returns), np.empty_like(estimates)
    losses[0] = value_gradient(estimates[:count], returns, weight, delta[:count])
    for row in range(count):
        for signal in range(returns.shape[1]):
            baseline = estimates[count + row, signal]
            error, moved = baseline - returns[row, signal], baseline - old[row, signal]
            held = error - moved + min(max(moved, -epsilon), epsilon)
            is_held = abs(moved) > epsilon and abs(held) > abs(error)
            losses[1] += weight * (held if is_held else error) ** 2
            delta[count + row, signal] = 0 if is_held else 0.5 * weight * error
    return delta
