"""The one place that picks the pool for a game."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from tiltyard.envs.pool import EnvPool
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.parameters import ParameterValue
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
    if env.scene is None:
        from tiltyard.envs.unity import UnityPool

        return UnityPool(
            env, engine, env_ids, seed, log_dir, parameters, has_stepped, side_channels
        )
    if side_channels is not None and 0 in env_ids:
        logger.warning("Only Unity games have side channels, so %s ignores them.", env.env_path)
    from tiltyard.envs.scenes.pool import ScenePool

    return ScenePool(env, env_ids, seed, parameters)
