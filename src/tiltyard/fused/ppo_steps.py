"""The gradient steps of one of PPO's two networks, on several threads and with no Python."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tiltyard.algorithms.on_policy import OnPolicyBatch, Scheduled
from tiltyard.algorithms.optim import squared_norm
from tiltyard.fused.apart import DenseInputs, Steps, descend_share
from tiltyard.fused.conv_net import layout_of
from tiltyard.fused.ppo_losses import policy_gradient, value_gradient
from tiltyard.fused.stack import NO_COLUMNS, NO_LENGTHS, Layers, Stack
from tiltyard.fused.steps import PHASES_PER_STEP, Descent, row_edges
from tiltyard.kernels.jit import kernel, part_of_kernel
from tiltyard.kernels.phases import next_task, task_done
from tiltyard.kernels.threads import PerThread, ThreadPool
from tiltyard.networks.model import Model, span_of
from tiltyard.networks.network import Network
from tiltyard.specs import Array

f32 = np.float32


class _Examples(NamedTuple):
    """The rows of some minibatches, each of which is cut into shards."""

    sequence_edges: Array  # [1 + steps * shards]
    row_edges: Array
    inputs: DenseInputs
    memory: Array  # by sequence; used up
    lengths: Array
    returns: Array  # for a critic; an actor is given none
    allowed: Array
    continuous: Array
    discrete: Array
    log_prob: Array
    advantage: Array


class _Objective(NamedTuple):
    start: int  # of the network's parameters
    end: int
    outputs: int
    log_sigma_start: int
    branch_edges: Array
    epsilon: float
    beta: float


class NetworkSteps(Steps):
    def __init__(self, model: Model, network: Network, gradients: Array, pool: ThreadPool) -> None:
        super().__init__(model, network, gradients, pool)
        self._is_actor = network is model.actor
        layout = layout_of(network)
        self._outputs = layout.outputs
        self._stack = PerThread(partial(Stack, model.flat.values.numpy(), layout))

    def prepare(
        self, batch: OnPolicyBatch, inputs: DenseInputs, steps: int, now: Scheduled
    ) -> None:
        """For so many minibatches of equally many sequences. The last ones must be finished."""
        model, lengths = self._model, batch.sequences.lengths
        memory = batch.sequences.memory if self._is_actor else batch.critic_memory
        edges = self._begin(len(inputs.places if lengths is None else lengths), steps, now, kinds=1)
        examples = _Examples(
            edges,
            row_edges(edges, lengths),
            inputs,
            NO_COLUMNS if memory is None else memory,
            NO_LENGTHS if lengths is None else lengths,
            batch.returns[:0] if self._is_actor else batch.returns,
            batch.allowed,
            batch.continuous,
            batch.discrete,
            batch.log_prob,
            batch.advantage,
        )
        objective = _Objective(
            self._span.start,
            self._span.stop,
            self._outputs,
            span_of(model.actor.log_sigma).start,
            model.actor.spec.actions.branch_edges,
            float(now.epsilon),
            float(now.beta),
        )
        rows = int(np.diff(examples.row_edges).max())
        given = objective, examples, self.descent, self._gradients, self._losses
        self._share_out(lambda *turn: _train(self._stack.value.with_room(rows), *given, *turn))


@kernel
def _train(
    layers: Layers,
    objective: _Objective,
    examples: _Examples,
    descent: Descent,
    gradients: Array,
    losses: Array,
    progress: Array,
    end: int,
    thread: int,
) -> None:
    shards = losses.shape[1]
    while True:
        phase, shard = next_task(progress, end, thread)
        if phase < 0:
            return
        step = phase // PHASES_PER_STEP
        if phase % PHASES_PER_STEP == 0:
            gradient, part = gradients[shard], step * shards + shard
            weight = 1 / (
                examples.row_edges[(step + 1) * shards] - examples.row_edges[step * shards]
            )
            losses[step, shard, 0] = _differentiate(
                layers, objective, examples, part, weight, descent.values, gradient
            )
            descent.norms[shard] = squared_norm(gradient[objective.start : objective.end])
        else:
            descend_share(descent, step, gradients[:shards], objective.start, objective.end, shard)
        task_done(progress)


@part_of_kernel
def _differentiate(
    layers: Layers,
    objective: _Objective,
    examples: _Examples,
    part: int,
    weight: float,  # of one row in the minibatch's mean
    values: Array,
    gradient: Array,
) -> float:
    rows = slice(examples.row_edges[part], examples.row_edges[part + 1])
    sequences = slice(examples.sequence_edges[part], examples.sequence_edges[part + 1])
    distinct, places = examples.inputs.distinct, examples.inputs.places[rows]
    inputs, lengths = np.empty((len(places), distinct.shape[1]), f32), examples.lengths[sequences]
    for row in range(len(places)):
        line, source = inputs[row], distinct[places[row]]
        for i in range(len(line)):
            line[i] = source[i]
    outputs = np.empty((len(inputs), objective.outputs), f32)
    delta = np.empty((len(inputs), objective.outputs), f32)
    layers.forward(inputs, examples.memory[sequences], lengths, outputs)
    if len(examples.returns):
        loss = value_gradient(outputs, examples.returns[rows], weight / objective.outputs, delta)
    else:
        first = objective.log_sigma_start
        sigmas = slice(first, first + examples.continuous.shape[1])
        loss = policy_gradient(
            outputs,
            values[sigmas],
            objective.branch_edges,
            examples.allowed[rows],
            examples.continuous[rows],
            examples.discrete[rows],
            examples.log_prob[rows],
            examples.advantage[rows],
            objective.epsilon,
            objective.beta,
            weight,
            delta,
            gradient[sigmas],
        )
    layers.backward(inputs, lengths, delta, gradient, np.empty((0, 0), f32))
    return loss
