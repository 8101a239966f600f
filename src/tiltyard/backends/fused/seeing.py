"""A network with cameras or a goal, without autograd, whose many small steps would keep the
actor's lane and the critic's waiting for each other's turn at the interpreter."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from tiltyard.backends.fused.layers import Activated, Chain, Eye, Hyper, Layer, Linear
from tiltyard.backends.seam import Sequences
from tiltyard.kernels.dense import joined
from tiltyard.networks.encoder import hyper_goals
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.network import Network
from tiltyard.networks.visual import ImageEncoder, has_kernels
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import Array, ObservationKind, ObservationSpec


def suits_seeing_stack(observations: Sequence[ObservationSpec], settings: NetworkSettings) -> bool:
    kinds = {ObservationKind.VECTOR}
    goals = {observations[index].kind for index in hyper_goals(observations, settings)}
    if goals - kinds or settings.memory or settings.encoder:
        return False
    if has_kernels(settings.vis_encode_type):
        kinds.add(ObservationKind.IMAGE)
    return all(sensor.kind in kinds for sensor in observations)


class SeeingStack:
    def __init__(
        self, network: Network, settings: NetworkSettings, flat: FlatParameters, threads: int
    ) -> None:
        body = network.body
        self._eyes = {
            int(index): Eye(encoder, flat, threads)
            for index, encoder in body.images.items()
            if isinstance(encoder, ImageEncoder)
        }
        hidden: list[Layer] = []
        for layer in body.layers.children():
            assert isinstance(layer, nn.Linear)
            hidden += [Linear(layer, flat), Activated(settings.activation)]
        self._hidden = Chain(*hidden)
        self._goal_sensors = body.goal_sensors
        self._hyper = Hyper(body.hyper, flat) if body.hyper else None
        last = [Activated(settings.activation)] if body.hyper else []
        self._head = Chain(*last, Linear(network.head, flat))

    def evaluate(self, sequences: Sequences) -> tuple[Array, Array | None]:
        parts = list(sequences.observations)
        for index, eye in self._eyes.items():
            parts[index] = eye.forward(parts[index])
        self._edges = np.cumsum([0, *(part.shape[1] for part in parts)])
        hidden = self._hidden.forward(joined(parts))
        if self._hyper:
            hidden = self._hyper.forward(hidden, joined([parts[i] for i in self._goal_sensors]))
        return self._head.forward(hidden), None

    def backward(self, output_gradient: Array) -> None:
        delta = self._head.backward(output_gradient)
        if self._hyper:
            delta = self._hyper.backward(delta)
        delta = self._hidden.backward(delta)
        for index, eye in self._eyes.items():
            eye.backward(delta[:, self._edges[index] : self._edges[index + 1]])
