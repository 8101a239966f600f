"""PPO's actor and critic, each going through many minibatches on a lane of its own.

Adam treats every parameter by itself. So unless something ties the two networks together, neither
need wait for the other after each minibatch, and neither needs Python between them.
"""

from functools import partial

import numpy as np

from tiltyard.backends.fused.adam import FusedAdam
from tiltyard.backends.lanes import Lanes
from tiltyard.backends.models import PPOModel, layout_of, span_of
from tiltyard.backends.seam import PPOBatch, PPOLosses
from tiltyard.kernels.dense import ACTIVATION_CODES, joined
from tiltyard.kernels.descent import Stepped, descend
from tiltyard.networks.network import Network
from tiltyard.specs import Array

_WORK_AT_ONCE = 3 * 10**8  # weights x rows: some tens of milliseconds, between looks at Ctrl-C


class Descent:
    def __init__(self, model: PPOModel, adam: FusedAdam, lanes: Lanes) -> None:
        self._adam = adam
        self._losses = np.zeros(len(PPOLosses._fields))
        self._model = model
        self._lanes = lanes
        self._actor, self._critic = self._stepped(model.actor), self._stepped(model.critic)
        self._row_work = len(model.flat.values)
        self.rows_at_once = _WORK_AT_ONCE // self._row_work

    def run(self, batch: PPOBatch, size: int, epsilon: float, beta: float, rate: float) -> None:
        """`batch` holds minibatches of `size` rows."""
        model, inputs = self._model, joined(batch.sequences.observations)
        steps = model.adam_steps.numpy()

        def descend_with(network: Stepped, returns: Array) -> tuple[float, int]:
            return descend(
                network,
                inputs,
                size,
                float(steps),
                rate,
                returns,
                span_of(model.actor.log_sigma).start,
                model.actor.spec.actions.branch_edges,
                batch.allowed,
                batch.continuous,
                batch.discrete,
                batch.log_prob,
                batch.advantage,
                epsilon,
                beta,
            )

        tasks = [
            partial(descend_with, self._actor, batch.returns[:0]),
            partial(descend_with, self._critic, batch.returns),
        ]
        losses, skipped = zip(*self._lanes.run(tasks, len(inputs) * self._row_work), strict=True)
        steps += len(inputs) // size - min(skipped)
        self._adam.skipped += max(skipped)
        self._losses += losses

    def take_losses(self) -> PPOLosses:
        losses = PPOLosses(*self._losses.tolist())
        self._losses[:] = 0
        return losses

    def _stepped(self, network: Network) -> Stepped:
        model, span = self._model, span_of(network)
        layout = layout_of(network, model.actor.settings)
        flats = model.flat.values, model.flat.gradient, model.adam_mean, model.adam_square
        code = ACTIVATION_CODES[layout.activation]
        return Stepped(layout.layers, code, span.start, span.stop, *(f.numpy() for f in flats))
