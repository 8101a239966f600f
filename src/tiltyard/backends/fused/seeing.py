"""A network with cameras or a goal, without autograd, whose many small steps would keep the
actor's lane and the critic's waiting for each other's turn at the interpreter."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import nn

from tiltyard.backends.fused.layers import Activated, Chain, Eye, Hyper, Layer, Linear
from tiltyard.backends.seam import Sequences
from tiltyard.kernels.dense import joined
from tiltyard.networks.encoder import hyper_goals
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.network import Actor, Network
from tiltyard.networks.visual import ImageEncoder, has_kernels
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import Array, BehaviorSpec, ObservationKind, ObservationSpec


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

    def evaluate(
        self, sequences: Sequences, known: dict[bytes, Array] | None = None
    ) -> tuple[Array, Array | None]:
        """For acting, `known` keeps each goal's generated matrix until the weights change."""
        parts = list(sequences.observations)
        for index, eye in self._eyes.items():
            parts[index] = eye.forward(parts[index])
        self._edges = [0, *accumulate(part.shape[1] for part in parts)]
        hidden = self._hidden.forward(joined(parts))
        if self._hyper:
            goals = joined([parts[index] for index in self._goal_sensors])
            if known is None:
                hidden = self._hyper.forward(hidden, goals)
            else:
                hidden = self._hyper.recall(hidden, goals, known)
        return self._head.forward(hidden), None

    def backward(self, output_gradient: Array) -> None:
        delta = self._head.backward(output_gradient)
        if self._hyper:
            delta = self._hyper.backward(delta)
        delta = self._hidden.backward(delta)
        for index, eye in self._eyes.items():
            eye.backward(delta[:, self._edges[index] : self._edges[index + 1]])


class SeeingActor:
    """A collector's own copy of such an actor."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, squashed: bool) -> None:
        actor = Actor(spec, settings, torch.Generator(), squashed)
        flat = FlatParameters([actor])
        self._weights = flat.values.numpy()
        self._stack = SeeingStack(actor, settings, flat, threads=1)
        self._known: dict[bytes, Array] = {}

    def load(self, weights: Array) -> None:
        self._weights[:] = weights
        self._known.clear()

    def __call__(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return self._stack.evaluate(sequences, self._known)
