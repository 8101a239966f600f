"""What every algorithm is given, and what it offers."""

from collections.abc import Iterator, Mapping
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
from tiltyard.experience.rows import row_type
from tiltyard.maths.normalizer import Normalizer
from tiltyard.metrics.statistics import Statistics
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.specs import BehaviorSpec


@dataclass
class Setup:
    spec: BehaviorSpec
    settings: BehaviorSettings  # its hyperparameters may be replaced between updates
    compute: Compute
    normalizer: Normalizer
    statistics: Statistics
    peers: Peers
    random: np.random.Generator  # the same in every learner
    own_random: np.random.Generator
    first_step: int  # above 0 on a resume
    demonstrations: Mapping[str, Rollout]  # by demo_path; none if nothing will be learned

    def expert(self, demo_path: str, sequence_length: int) -> Buffer:
        """The recorded steps, whose continuous actions are on Unity's scale."""
        rollout = self.demonstrations.get(demo_path)
        rows = row_type(self.spec, self.settings.network_settings)
        buffer = Buffer(rows, len(rollout.rows) if rollout else 0, sequence_length)
        if rollout:
            buffer.add(rollout)
        return buffer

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

    def disown(self) -> None:
        """The weights were replaced: drop what only the old ones could learn from."""

    def steps_until_update(self, step: int) -> int:
        """Zero or less when an update is due, by what was counted."""

    def update(self, step: int) -> Iterator[None]:
        """Yields once when it is prepared, then after each gradient step.

        A run that is ending may abandon it at any yield.
        """
