"""The figures that change from moment to moment."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple


class Load(NamedTuple):
    """Shares of the time, from 0 to 1. Their sum exceeds 1 when the parts overlap."""

    game: float
    acting: float
    learning: float


@dataclass(slots=True)
class Progress:
    step: int
    max_steps: int
    mean_reward: float | None = None


@dataclass(slots=True)
class Board:
    """Written by the training loop, and read by the display's thread."""

    behaviors: dict[str, Progress] = field(default_factory=dict)
    load: Load | None = None


class Mark(NamedTuple):
    """A step count at a moment."""

    step: int
    moment: float

    @classmethod
    def now(cls, step: int) -> "Mark":
        return cls(step, time.perf_counter())

    def speed_since(self, earlier: "Mark") -> float:
        seconds = self.moment - earlier.moment
        return (self.step - earlier.step) / seconds if seconds > 0 else 0.0
