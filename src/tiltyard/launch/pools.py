"""Which environments a collector gets, and starting them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np

from tiltyard.envs.opening import open_pool
from tiltyard.envs.pool import EnvPool
from tiltyard.envs.scenes.catalog import make_scene
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.parameters import ParameterValue
from tiltyard.steps import Actions
from tiltyard.unity.channels import ChannelFactory

PLAYERS_PER_COLLECTOR = 8
_CORES_PER_COLLECTOR = 4  # its players need most of them
_SCENE_STEP_WORTH_A_PROCESS = 1e-3  # seconds


@dataclass(frozen=True)
class PoolPlan:
    env: EnvSettings
    engine: EngineSettings
    env_ids: range
    seed: int
    log_dir: Path
    parameters: Mapping[str, ParameterValue]
    log_level: int
    has_stepped: bool = False  # in this run, so the game is known to work
    side_channels: ChannelFactory | None = None

    def open(self) -> EnvPool:
        return open_pool(
            self.env,
            self.engine,
            self.env_ids,
            self.seed,
            self.log_dir,
            self.parameters,
            has_stepped=self.has_stepped,
            side_channels=self.side_channels,
        )


def collector_count(env: EnvSettings, cores: int) -> int:
    """One collector acts for all its environments in one batch, so it pays to have few."""
    if env.num_collectors != "auto":
        wanted = env.num_collectors
    elif env.scene is None:
        wanted = min(env.environments // PLAYERS_PER_COLLECTOR, cores // _CORES_PER_COLLECTOR)
    elif env.environments > 1 and _scene_step_seconds(env) > _SCENE_STEP_WORTH_A_PROCESS:
        wanted = cores
    else:
        wanted = min(env.environments // PLAYERS_PER_COLLECTOR, cores // 2)
    return max(min(wanted, env.environments), 1)


def _scene_step_seconds(env: EnvSettings) -> float:
    scene = make_scene(str(env.scene), 0, env.env_args or ())
    step, spec, durations = scene.reset(), scene.spec.actions, []
    for _ in range(5):
        actions = Actions(
            np.zeros((step.decisions, spec.continuous), np.float32),
            np.zeros((step.decisions, len(spec.branches)), np.int32),
        )
        started = perf_counter()
        step = scene.step(actions)
        durations.append(perf_counter() - started)
    return min(durations)
