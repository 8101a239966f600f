"""SAC's arithmetic without autograd. `algorithms.sac` is the reference.

A gradient is two tasks, which can each take a thread: the policy with V, and the two Q networks.
An update's last steps are made while the game plays, with the actor as it was before them.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tiltyard.algorithms.algorithm import Minibatches, Part, Setup
from tiltyard.algorithms.optim import CpuAdam, squared_norm
from tiltyard.algorithms.sac import SAC, SACBatch
from tiltyard.fused.background import MOST_WORK_LEFT, BackgroundSteps
from tiltyard.fused.conv_net import layout_of
from tiltyard.fused.ppo_losses import value_gradient
from tiltyard.fused.sac_losses import (
    continuous_policy_gradient,
    discrete_policy_gradient,
    polyak_update,
    q_gradient,
    soft_value,
    squashed_sample,
)
from tiltyard.fused.stack import NO_COLUMNS, NO_LENGTHS, Layers, Stack, joined
from tiltyard.fused.steps import (
    PHASES_PER_STEP,
    Descent,
    descend,
    descent_of,
    pieces,
    row_edges,
)
from tiltyard.kernels.actions import branch_log_probs
from tiltyard.kernels.jit import kernel, part_of_kernel
from tiltyard.kernels.phases import Phases, next_task, task_done
from tiltyard.networks.model import span_of
from tiltyard.specs import Array, Sequences

f32 = np.float32
_TASKS = 2
_MOST_STEPS_LEFT = 64  # by which the actor that plays is behind the one that learns
_LEAST_WORK = 4 * 10**7  # weights x rows. A smaller update would be mostly preparation
_POLICY, _VALUE, _Q1, _Q2, _MEAN_VALUE = range(5)  # as in SAC.loss_tags


class _Networks(NamedTuple):
    actor: Layers
    critic: Layers
    target: Layers
    q1: Layers
    q2: Layers
    fresh_q1: Layers  # each Q runs twice, perhaps at once: on the action taken, and on a fresh one
    fresh_q2: Layers


class _Model(NamedTuple):
    """In flat memory lie the actor, the two Q networks, V, and the entropy coefficients."""

    q_start: int
    critic_start: int
    critic_end: int
    values: Array
    gradient: Array
    target_values: Array
    branch_edges: Array
    target_entropy: Array
    entropy_shares: Array


class _Examples(NamedTuple):
    """The rows of some minibatches. Without a memory, `lengths` and the memories are empty."""

    sequence_edges: Array  # [1 + steps]
    row_edges: Array
    inputs: Array
    following: Array  # with a memory, each sequence from its start and one row further
    lengths: Array
    memory: Array
    critic_memory: Array
    allowed: Array
    continuous: Array
    discrete: Array
    rewards: Array
    discounts: Array
    noise: Array


class FusedSAC(SAC):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = self.model
        values, target_values = model.flat.values.numpy(), model.target_flat.values.numpy()
        networks = model.actor, model.critic, model.target, model.q1, model.q2, model.q1, model.q2
        self._stacks = [
            Stack(target_values if network is model.target else values, layout_of(network))
            for network in networks
        ]
        self._critic = Stack(values, layout_of(model.critic))
        self._flat = _Model(
            span_of(model.q1).start,
            span_of(model.critic).start,
            span_of(model.critic).stop,
            values,
            model.flat.gradient.numpy(),
            target_values,
            self._actions.branch_edges,
            model.target_entropy,
            model.entropy_shares,
        )
        self._loss_sums = self.loss_sums.numpy()
        self._background = BackgroundSteps(model, setup.statistics)
        work = len(values) * self._hyper.batch_size
        self._most_gathered = min(max(_LEAST_WORK // work, 1), _MOST_STEPS_LEFT // 2)
        self.rows_left = MOST_WORK_LEFT // len(values)

    def update(self, step: int) -> Iterator[None]:
        self._background.finish()
        yield from super().update(step)

    def drop_on_policy_data(self) -> None:
        self.model.held_actor = None

    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        self._background.wait()
        return self._critic.evaluate(sequences)

    def gradient(self, batch: SACBatch) -> None:
        phases, losses = self._prepare(batch, descent_of(self.model, 0, 1, _TASKS))
        phases.finish(1)
        self._add_losses(losses)

    def _train(self, drawn: Minibatches, rate: float) -> Iterator[Part]:
        if self._setup.peers.size > 1 or self._cloning:  # they have a part in every step
            yield from super()._train(drawn, rate)
            return
        model, threads = self.model, self._setup.thread_pool.cores // 2  # the game needs cores too
        left = min(self.rows_left, _MOST_STEPS_LEFT * self._hyper.batch_size)
        for starts, counts in pieces([drawn], self.buffer, left):
            batch = self._batch(starts)
            self._background.finish()
            # Also on one core, so that a seed gives the same run on any number of them.
            model.held_actor = model.flat.values[: self._flat.q_start].clone()
            self._begin(batch, descent_of(model, rate, len(counts), _TASKS), threads)
            yield from (Part(each, 1.0) for each in starts.reshape(len(counts), -1))
        if not threads:
            self._background.wait()

    def _report_losses(self, rate: float) -> None:
        self._background.then(partial(super()._report_losses, rate))

    def _begin(self, batch: SACBatch, descent: Descent, threads: int) -> None:
        phases, losses = self._prepare(batch, descent)
        end, optimizer = PHASES_PER_STEP * len(losses), self.optimizer
        assert isinstance(optimizer, CpuAdam)
        optimizer.unsettled = len(losses)

        def wait() -> None:
            phases.finish(end)
            self.model.adam_steps.fill_(descent.counts[-1])

        def tally() -> None:
            optimizer.skipped, optimizer.unsettled = optimizer.skipped + descent.skipped, 0
            self._add_losses(losses)

        self._background.begin(wait)
        self._background.then(tally)
        phases.start(end, threads)

    def _add_losses(self, losses: Array) -> None:
        with np.errstate(over="ignore"):  # the optimiser notices, and the user is told
            self._loss_sums += losses.sum(axis=0)

    def _prepare(self, batch: SACBatch, descent: Descent) -> tuple[Phases, Array]:
        """The work, and where it will write each step's losses."""
        observations, memory, lengths = batch.sequences
        steps = len(descent.counts) - 1
        edges = np.arange(steps + 1) * len(batch.rewards if lengths is None else lengths) // steps
        examples = _Examples(
            edges,
            row_edges(edges, lengths),
            joined(observations),
            joined(batch.following.observations),
            NO_LENGTHS if lengths is None else lengths,
            NO_COLUMNS if memory is None else memory,
            NO_COLUMNS if batch.critic_memory is None else batch.critic_memory,
            batch.allowed,
            batch.continuous,
            batch.discrete,
            batch.rewards,
            batch.discounts,
            batch.noise,
        )
        rows = int(np.diff(examples.row_edges + (0 if lengths is None else edges)).max())
        networks = _Networks(*(stack.with_room(rows) for stack in self._stacks))
        losses = np.zeros((steps, len(self.loss_tags)))
        given = networks, self._flat, examples, descent, float(self._hyper.tau), losses
        return Phases(partial(_train, *given), _TASKS, self._setup.thread_pool), losses


@kernel
def _train(
    networks: _Networks,
    model: _Model,
    examples: _Examples,
    descent: Descent,
    tau: float,
    losses: Array,
    progress: Array,
    end: int,
    thread: int,
) -> None:
    gradient, q_start, critic_start = model.gradient, model.q_start, model.critic_start
    while True:
        phase, task = next_task(progress, end, thread)
        if phase < 0:
            return
        step = phase // PHASES_PER_STEP
        if phase % PHASES_PER_STEP == 0 and task == 0:
            _learn_policy_and_value(networks, model, examples, step, losses[step])
            own = squared_norm(gradient[:q_start]) + squared_norm(gradient[critic_start:])
            descent.norms[task] = own
        elif phase % PHASES_PER_STEP == 0:
            _learn_q(networks, model, examples, step, losses[step])
            descent.norms[task] = squared_norm(gradient[q_start:critic_start])
        elif task == 0:
            descend(descent, step, gradient, int(np.int64(0)), q_start)
            descend(descent, step, gradient, critic_start, len(gradient))
            polyak_update(model.target_values, model.values[critic_start : model.critic_end], tau)
        else:
            descend(descent, step, gradient, q_start, critic_start)
        task_done(progress)


@kernel
def _beside(left: Array, right: Array) -> Array:
    both = np.empty((len(left), left.shape[1] + right.shape[1]), f32)
    for row in range(len(both)):
        line, first = both[row], left.shape[1]
        for i in range(first):
            line[i] = left[row, i]
        for i in range(right.shape[1]):
            line[first + i] = right[row, i]
    return both


@kernel
def _outputs(layers: Layers, inputs: Array, memory: Array, lengths: Array, width: int) -> Array:
    outputs = np.empty((len(inputs), width), f32)
    layers.forward(inputs, memory, lengths, outputs)
    return outputs


@kernel
def _blank(memory: Array) -> Array:
    """As in ML-Agents, Q starts each sequence with no memory."""
    return np.zeros(memory.shape, f32)


@part_of_kernel
def _learn_q(
    networks: _Networks, model: _Model, examples: _Examples, step: int, losses: Array
) -> None:
    first, end = examples.row_edges[step], examples.row_edges[step + 1]
    sequences = slice(examples.sequence_edges[step], examples.sequence_edges[step + 1])
    lengths, memory = examples.lengths[sequences], examples.critic_memory[sequences]
    rows, signals, edges = end - first, examples.rewards.shape[1], model.branch_edges
    # With a memory, the target has one more row for each sequence.
    further, is_kept = lengths.copy(), np.ones(rows + len(lengths), np.bool_)
    place = 0
    for sequence in range(len(lengths)):
        further[sequence] += 1
        is_kept[place] = False
        place += further[sequence]
    following = examples.following[first + (sequences.start if len(lengths) else 0) :]
    values = _outputs(networks.target, following[: len(is_kept)], memory.copy(), further, signals)
    target, row = np.empty((rows, signals), f32), first
    for place in range(len(is_kept)):
        if is_kept[place]:
            for i in range(signals):
                future = examples.discounts[row, i] * values[place, i]
                target[row - first, i] = examples.rewards[row, i] + future
            row += 1

    inputs = _beside(examples.inputs[first:end], examples.continuous[first:end])
    choices, chosen = max(edges[-1], 1), examples.discrete[first:end]
    for index in (_Q1, _Q2):
        network = networks.q1 if index == _Q1 else networks.q2
        q = _outputs(network, inputs, _blank(memory), lengths, signals * choices)
        delta = np.zeros(q.shape, f32)
        shape = rows, signals, choices
        losses[index] = q_gradient(
            q.reshape(shape), target, chosen, edges, 1 / rows, delta.reshape(shape)
        )
        network.backward(inputs, lengths, delta, model.gradient, np.empty((0, 0), f32))


@part_of_kernel
def _learn_policy_and_value(
    networks: _Networks, model: _Model, examples: _Examples, step: int, losses: Array
) -> None:
    span = slice(examples.row_edges[step], examples.row_edges[step + 1])
    sequences = slice(examples.sequence_edges[step], examples.sequence_edges[step + 1])
    inputs, noise, allowed = examples.inputs[span], examples.noise[span], examples.allowed[span]
    lengths, memory = examples.lengths[sequences], examples.critic_memory[sequences]
    edges, gradient, unwanted = model.branch_edges, model.gradient, np.empty((0, 0), f32)
    (rows, continuous), signals, branches = noise.shape, examples.rewards.shape[1], len(edges) - 1
    coefficients = model.values[model.critic_end :].copy()
    for kind in range(len(coefficients)):
        coefficients[kind] = math.exp(coefficients[kind])

    # What the present policy would do.
    width = 2 * continuous + np.int64(edges[-1])
    head = _outputs(networks.actor, inputs, examples.memory[sequences].copy(), lengths, width)
    actions, negative_entropy = np.empty(noise.shape, f32), np.zeros((rows, 1 + branches), f32)
    squashed_sample(head, noise, actions, negative_entropy)
    log_probs = branch_log_probs(head, allowed, edges)
    probabilities = _probabilities(log_probs, edges, negative_entropy)
    q_inputs, shape = _beside(inputs, actions), (rows, signals, probabilities.shape[1])
    q1 = _outputs(networks.fresh_q1, q_inputs, _blank(memory), lengths, signals * shape[2])
    q2 = _outputs(networks.fresh_q2, q_inputs, _blank(memory), lengths, signals * shape[2])

    entropy_cost = np.zeros(rows, f32)
    for kind, share in enumerate(model.entropy_shares):
        mean = 0.0
        for row in range(rows):
            entropy_cost[row] += negative_entropy[row, kind] * coefficients[kind] * share
            mean += negative_entropy[row, kind] / rows
        gradient[model.critic_end + kind] = -(mean + model.target_entropy[kind]) * share
        losses[_POLICY] += mean * coefficients[kind]

    target, delta = np.empty((rows, signals), f32), np.empty((rows, signals), f32)
    soft_value(q1.reshape(shape), q2.reshape(shape), probabilities, branches, entropy_cost, target)
    values = _outputs(networks.critic, inputs, memory.copy(), lengths, signals)
    losses[_VALUE] = value_gradient(values, target, 1 / values.size, delta) / 2
    for value in values.ravel():
        losses[_MEAN_VALUE] += value / values.size
    networks.critic.backward(inputs, lengths, delta, gradient, unwanted)

    # Each kind of action adds Q to the loss once.
    weight = ((continuous > 0) + (branches > 0)) / signals
    q, q_delta = np.zeros(probabilities.shape, f32), np.empty(q1.shape, f32)
    for row in range(rows):
        for column in range(q1.shape[1]):
            choice = column % shape[2]
            q[row, choice] += weight * q1[row, column]
            q_delta[row, column] = -weight * probabilities[row, choice] / rows
            losses[_POLICY] += q_delta[row, column] * q1[row, column]
    head_delta, slopes = np.empty(head.shape, f32), np.empty(noise.shape, f32)
    if continuous:
        networks.fresh_q1.backward(q_inputs, lengths, q_delta, gradient[:0], slopes)
        heat = np.float64(coefficients[0])
        continuous_policy_gradient(head, noise, actions, slopes, heat, 1 / rows, head_delta)
    discrete_policy_gradient(
        log_probs, probabilities, allowed, edges, q, coefficients[1:], 1 / rows, head_delta
    )
    networks.actor.backward(inputs, lengths, head_delta, gradient, unwanted)


@kernel
def _probabilities(log_probs: Array, edges: Array, negative_entropy: Array) -> Array:
    """[N, choices], or ones [N, 1] without branches. Each branch's negative entropy is added."""
    probabilities = np.ones((len(log_probs), max(log_probs.shape[1], 1)), f32)
    for row in range(len(log_probs)):
        for branch in range(len(edges) - 1):
            for i in range(edges[branch], edges[branch + 1]):
                probabilities[row, i] = math.exp(log_probs[row, i])
                negative_entropy[row, 1 + branch] += probabilities[row, i] * log_probs[row, i]
    return probabilities
