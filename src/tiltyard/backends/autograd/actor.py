"""A collector's own copy of an actor."""

import torch

from tiltyard.backends.autograd.tensors import evaluate, take_cores
from tiltyard.backends.devices import acting_device
from tiltyard.backends.seam import Sequences
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.network import Actor
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import Array, BehaviorSpec


class TorchActor:
    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, squashed: bool, device: str
    ) -> None:
        self._device = acting_device(device)
        actor = Actor(spec, settings, torch.Generator(), squashed)
        self._actor = actor.requires_grad_(False).to(self._device)
        self._weights = FlatParameters([self._actor]).values

    def load(self, weights: Array) -> None:
        self._weights.copy_(torch.from_numpy(weights))
        if hyper := self._actor.body.hyper:
            hyper.remember_afresh()

    def __call__(self, sequences: Sequences) -> tuple[Array, Array | None]:
        # The other cores belong to the players while they step.
        take_cores(1)
        return evaluate(self._actor, sequences, self._device)
