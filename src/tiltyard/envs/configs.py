"""Some environments bring a config, and a bundled config brings its scene."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiltyard.envs.scenes.catalog import bundled_config, scene_of
from tiltyard.settings.game import SCENE_PREFIX
from tiltyard.settings.load import load_settings
from tiltyard.settings.run import RunSettings


def settings_for(
    config: str | Path | Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> RunSettings:
    named = overrides.get("env_path") if config is None else config
    if not (isinstance(named, str) and named.startswith(SCENE_PREFIX)):
        source = Path(config).expanduser() if isinstance(config, str | Path) else config
        return load_settings(source, overrides)

    name = named.removeprefix(SCENE_PREFIX)
    source = bundled_config(name)
    if overrides.get("env_path", named) == named:
        overrides = {**overrides, "env_path": SCENE_PREFIX + scene_of(name)}
    return load_settings(source, overrides)
