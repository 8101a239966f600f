"""What training returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tiltyard.metrics.summary import Summary


@dataclass(frozen=True)
class Result:
    """A run's paths and statistics. Each mapping goes by the behaviour's name."""

    run_folder: Path
    models: Mapping[str, Path] = field(default_factory=dict)  # the latest ONNX files
    checkpoints: Mapping[str, Path] = field(default_factory=dict)
    steps: Mapping[str, int] = field(default_factory=dict)
    mean_rewards: Mapping[str, float | None] = field(default_factory=dict)  # last 100 episodes
    summaries: Sequence[Summary] = field(default=(), repr=False)  # since the Trainer was made
