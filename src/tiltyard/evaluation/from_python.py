"""`tiltyard.evaluate`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltyard.envs.configs import overrides_of
from tiltyard.errors import SettingsError
from tiltyard.evaluation import evaluator
from tiltyard.settings.arguments import naming_arguments
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.validation import require_known

_KEYS = {*EnvSettings.model_fields, *EngineSettings.model_fields} - {"env_path", "num_collectors"}


@dataclass(frozen=True)
class Evaluation:
    """How one behaviour did. The intervals are of 95%, and None after a single episode."""

    mean_return: float
    return_interval: tuple[float, float] | None
    mean_group_return: float | None  # None without group rewards
    group_return_interval: tuple[float, float] | None
    mean_length: float  # in decisions
    episodes: int
    model: Path


@naming_arguments
def evaluate(
    model: str | os.PathLike[str],
    env: Any,
    *,
    episodes: int = 100,
    deterministic: bool = False,
    video: str | os.PathLike[str] | None = None,
    encoder: str | None = None,
    **flags: Any,
) -> dict[str, Evaluation]:
    """Measure a model as `tiltyard eval` does, and return each behaviour's result by its name.

    `model` is a run folder, a checkpoint, an ONNX file, or what `train` returned.
    `env` is as for `train`, and None waits for the Editor.
    `flags` are those of the game and the engine, such as `seed`, `num_envs` and `env_args`.
    """
    for flag in flags:
        require_known(flag, _KEYS, "There is no argument", f"It takes {', '.join(sorted(_KEYS))}.")
    if not hasattr(episodes, "__index__") or episodes < 1:
        raise SettingsError(f"`episodes` is {episodes!r}. Give a whole number above 0.")
    results = evaluator.evaluate(
        Path(model).expanduser(),
        overrides_of({"env": env, **flags}),
        int(episodes),
        deterministic,
        None if video is None else Path(video).expanduser(),
        [] if encoder is None else [encoder],
    )
    return {
        name: Evaluation(
            each.own_return.mean,
            each.own_return.interval,
            each.group_return.mean if each.group_return else None,
            each.group_return.interval if each.group_return else None,
            each.mean_length,
            each.episodes,
            each.model,
        )
        for name, each in results.items()
    }
