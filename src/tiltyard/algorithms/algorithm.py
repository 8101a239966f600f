"""What every algorithm is given, and what it offers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from tiltyard.backends.compute import Compute
from tiltyard.backends.models import Model
from tiltyard.backends.peers import Peers
from tiltyard.backends.seam import Optimizer
from tiltyard.experience.buffer import Buffer
from tiltyard.experience.rollout import Rollout
from tiltyard.maths.normalizer import Normalizer
from tiltyard.metrics.statistics import Statistics
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.specs import BehaviorSpec


@dataclass(frozen=True)
class Setup:
    spec: BehaviorSpec
    settings: BehaviorSettings
    compute: Compute
    normalizer: Normalizer
    statistics: Statistics
    peers: Peers
    random: np.random.Generator  # the same in every learner
    own_random: np.random.Generator
    first_step: int  # above 0 on a resume

    def torch_generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(int(self.random.integers(2**62)))

    def progress(self, step: int) -> float:
        return step / max(self.settings.max_steps, 1)


class Algorithm(Protocol):
    @property
    def model(self) -> Model: ...

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def buffer(self) -> Buffer: ...

    def count(self, rollout: Rollout) -> None:
        """Note experience that some learner has been dealt. Only the first learner does."""

    def absorb(self, rollout: Rollout) -> None:
        """Store this learner's share."""

    def steps_until_update(self, step: int) -> int:
        """Zero or less when an update is due, by what was counted."""

    def update(self, step: int) -> Iterator[None]:
        """Yields once when it is prepared, then after each gradient step.

        A run that is ending may abandon it at any yield.
        """
