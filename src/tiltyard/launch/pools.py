"""Which environments a collector gets, and starting them."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tiltyard.envs.pool import EnvPool, idle_actions, open_pool
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.parameters import ParameterValue
from tiltyard.specs import EnvStep
from tiltyard.unity.side_channels import ChannelFactory

PLAYERS_PER_COLLECTOR = 8
_CORES_PER_COLLECTOR = 4  # its players need most of them
_SCENE_STEP_WORTH_A_PROCESS = 1e-3  # seconds
_GYM_STEP_WORTH_A_PROCESS = 2e-4  # such a copy usually has one agent, a scene a dozen

PoolFactory = Callable[[Mapping[str, ParameterValue]], EnvPool]  # from the first parameters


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
    measures_game: bool = False  # for trainer_type auto
    shared_game: PoolFactory | None = None  # of a game that runs already, for a lone collector

    def open(self) -> EnvPool:
        if self.shared_game:
            return self.shared_game(self.parameters)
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
    elif env.is_unity:
        wanted = min(env.environments // PLAYERS_PER_COLLECTOR, cores // _CORES_PER_COLLECTOR)
    elif env.environments > 1 and _is_slow(env):
        wanted = cores
    else:
        wanted = min(env.environments // PLAYERS_PER_COLLECTOR, cores // 2)
    return max(min(wanted, env.environments), 1)


def _is_slow(env: EnvSettings) -> bool:
    """Whether a copy's step, which the collector itself simulates, is worth a process."""
    durations = []
    # Not copy 0, which gives the warnings of the whole run.
    with closing(open_pool(env, EngineSettings(), [1], 0, Path(), {})) as pool:
        for _ in range(6):
            for message in pool.receive(0):
                if isinstance(message, EnvStep):
                    durations.append(message.seconds)
                    asking = {key: step for key, step in message.steps.items() if step.decisions}
                    pool.reply(message.env_id, {key: idle_actions(asking[key]) for key in asking})
    limit = _GYM_STEP_WORTH_A_PROCESS if env.is_gym else _SCENE_STEP_WORTH_A_PROCESS
    return min(durations[1:]) > limit  # the first is a reset
