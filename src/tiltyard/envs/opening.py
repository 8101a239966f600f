"""The one place that picks the pool for a game."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from tiltyard.envs.pool import EnvPool
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.parameters import ParameterValue, RawFile
from tiltyard.unity.channels import ChannelFactory

logger = logging.getLogger(__name__)


def open_pool(
    env: EnvSettings,
    engine: EngineSettings,
    env_ids: Sequence[int],
    seed: int,
    log_dir: Path,
    parameters: Mapping[str, ParameterValue],
    *,
    has_stepped: bool = False,  # in this run, so the game is known to work
    side_channels: ChannelFactory | None = None,
    render: bool = False,  # for other libraries' environments, which must be told in advance
) -> EnvPool:
    """Each kind of pool is imported only when it is needed, to keep the start short."""
    if env.is_unity:
        from tiltyard.envs.unity import UnityPool

        return UnityPool(
            env, engine, env_ids, seed, log_dir, parameters, has_stepped, side_channels
        )
    has_files = any(isinstance(value, RawFile) for value in parameters.values())
    if (side_channels or has_files) and 0 in env_ids:
        logger.warning(
            "%s is not a Unity game, so it gets nothing that is sent by side channel.", env.env_path
        )
    if env.is_foreign:
        from tiltyard.envs.foreign.pool import ForeignPool

        return ForeignPool(env, env_ids, seed, parameters, render)
    from tiltyard.envs.scenes.pool import ScenePool

    return ScenePool(env, env_ids, seed, parameters)
