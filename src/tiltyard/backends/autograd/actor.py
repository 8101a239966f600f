"""A collector's own copy of an actor."""

import torch

from tiltyard.backends.autograd.tensors import evaluate, take_cores
from tiltyard.backends.seam import Sequences
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.network import Actor
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import Array, BehaviorSpec


class TorchActor:
    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings, squashed: bool) -> None:
        self._actor = Actor(spec, settings, torch.Generator(), squashed).requires_grad_(False)
        self.weights: Array = FlatParameters([self._actor]).values.numpy()

    def __call__(self, sequences: Sequences) -> tuple[Array, Array | None]:
        # The other cores belong to the players while they step.
        take_cores(1)
        return evaluate(self._actor, sequences, torch.device("cpu"))
