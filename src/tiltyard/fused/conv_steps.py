"""The gradient steps of one of PPO's two networks, where it has cameras or a goal.

A hypernetwork's generator needs nothing from the encoders but the gradient of its matrices, and
they need nothing from it but those matrices. So from one minibatch's loss to the next, each is a
chain of its own: back through it, Adam, and forward again. One waits on memory, and the other on
arithmetic, and they take a thread each.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tiltyard.algorithms.on_policy import OnPolicyBatch, Scheduled
from tiltyard.algorithms.optim import factored_adam_step, factored_squared_norm, squared_norm
from tiltyard.fused.apart import Steps
from tiltyard.fused.conv_net import ConvNet, Hyper
from tiltyard.fused.steps import Descent, descend, descent_of
from tiltyard.kernels.chains import Chains, Round, Task
from tiltyard.kernels.threads import ThreadPool
from tiltyard.networks.flat import FEW_ROWS
from tiltyard.networks.model import Model, span_of
from tiltyard.networks.network import Network
from tiltyard.specs import Array

# From a network's outputs for some rows of a batch, to the loss and the outputs' gradient.
Loss = Callable[[Array, OnPolicyBatch, slice, Scheduled], tuple[float, Array]]


class ConvSteps(Steps):
    """Each part of the network skips a step when its own gradient is not finite."""

    def __init__(self, model: Model, network: Network, loss: Loss, pool: ThreadPool) -> None:
        super().__init__(model, network, model.flat.written_gradient.numpy()[None], pool)
        self._network, self._loss = ConvNet(network, model.flat, pool.cores // 2), loss
        self._trunk = [self._span]
        if layer := network.body.hyper:
            self._wide = span_of(layer.last.weight)
            first, end = span_of(layer.first).start, span_of(layer.last).stop
            self._trunk = [slice(self._span.start, first), slice(end, self._span.stop)]
            self._code = [slice(first, self._wide.start), slice(self._wide.stop, end)]
        self._chains = Chains(pool)

    def prepare(self, minibatches: list[OnPolicyBatch], now: Scheduled) -> None:
        """The last ones must be finished."""
        steps = len(minibatches)
        self._begin(sum(len(batch.advantage) for batch in minibatches), steps, now, kinds=1)
        self._wide_descent, self._code_descent = (
            descent_of(self._model, now.learning_rate, steps, 1) for _ in range(2)
        )
        self._chains.take(self._rounds(minibatches, now))

    def start(self, threads: int) -> None:
        if threads:
            self._chains.start()

    def finish(self, steps: int | None = None) -> None:
        self._chains.finish(1 + (steps or len(self._losses)))

    def _rounds(self, minibatches: list[OnPolicyBatch], now: Scheduled) -> Iterator[Round]:
        """Every round but the first completes a step."""
        network, hyper = self._network, self._network.hyper
        trunk, generator = list[Task](), list[Task]()
        for step, batch in enumerate(minibatches):
            seen = batch.sequences.observations
            trunk.append(partial(network.encode, seen))
            if hyper:
                generator.append(partial(hyper.generate, network.goals(seen)))
            yield trunk, generator
            self._losses[step], delta = self._loss(network.outputs(), batch, slice(None), now)
            trunk = [
                partial(network.backward_encoders, network.backward_head(delta)),
                partial(self._descend, self.descent, self._trunk, step),
            ]
            generator = [partial(self._learn_generator, hyper, step)] if hyper else []
        yield trunk, generator

    def _learn_generator(self, hyper: Hyper, step: int) -> None:
        delta, descent = hyper.matrix_gradient, self._wide_descent
        if len(delta) > FEW_ROWS:
            below = hyper.wide.backward(delta)
            self._descend(descent, [self._wide], step)
        else:
            # One pass over the weights moves them, and gives their input's gradient as well.
            codes = hyper.wide.inputs
            below = np.zeros_like(codes)
            hyper.wide.write_bias_gradient(delta)
            is_finite = math.isfinite(factored_squared_norm(delta, codes))
            descent.counts[step + 1] = count = descent.counts[step] + is_finite
            if not is_finite:
                self._code_descent.counts[step + 1] = self._code_descent.counts[step]
                return
            values, mean, square = (
                whole[self._wide].reshape(delta.shape[1], -1)
                for whole in (descent.values, descent.mean, descent.square)
            )
            rate, lines = descent.learning_rate, len(values)
            factored_adam_step(
                values, delta, codes, mean, square, below, 0, lines, count, rate, 1.0
            )
        hyper.code.backward(below)
        self._descend(self._code_descent, self._code, step)

    def _descend(self, descent: Descent, spans: list[slice], step: int) -> None:
        gradient = self._gradients[0]
        descent.norms[0] = sum(squared_norm(gradient[span]) for span in spans)
        for span in spans:
            descend(descent, step, gradient, span.start, span.stop)
