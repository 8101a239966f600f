"""The keyword arguments of an environment, as settings."""

from collections.abc import Mapping
from typing import Any

from tiltyard.errors import SettingsError
from tiltyard.settings.game import EngineSettings, EnvSettings
from tiltyard.settings.keys import closest
from tiltyard.settings.load import load_settings

_NOT_OPTIONS = ("env_path", "num_envs", "num_collectors", "no_graphics_monitor")
_KEYS = [
    key
    for key in (*EnvSettings.model_fields, *EngineSettings.model_fields)
    if key not in _NOT_OPTIONS
]


def read_options(env: object, options: Mapping[str, Any]) -> tuple[EnvSettings, EngineSettings]:
    """The keys are those of `env_settings` and `engine_settings`. None is the default."""
    for key in options:
        if key not in _KEYS:
            guess = closest(key, _KEYS, cutoff=0.8)
            cure = f"Did you mean {guess}?" if guess else f"Its settings are {', '.join(_KEYS)}."
            raise SettingsError(f"An environment has no setting {key!r}. {cure}")
    given = {key: value for key, value in {**options, "env_path": env}.items() if value is not None}
    # The caller hears of each crash, and so sets the pace of restarts.
    settings = load_settings({}, {"restarts_rate_limit_n": -1, **given})
    if settings.env_settings.environments > 1:
        raise SettingsError(
            "An environment has one player. Give either a build or attach=1, and make an "
            "environment for each further player."
        )
    return settings.env_settings, settings.engine_settings
