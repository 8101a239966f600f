"""What was typed, and the settings that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltyard.envs.scenes.catalog import bundled_config, scene_of
from tiltyard.settings.load import load_settings
from tiltyard.settings.run import SCENE_PREFIX, RunSettings


@dataclass(frozen=True)
class Arguments:
    command: str
    config: str | None
    overrides: Mapping[str, Any]
    json: bool

    @property
    def debug(self) -> bool:
        return "debug" in self.overrides

    def settings(self) -> RunSettings:
        """A built-in scene brings its config, and a bundled config brings its scene."""
        named = self.overrides.get("env_path", "") if self.config is None else self.config
        if not named.startswith(SCENE_PREFIX):
            source = None if self.config is None else Path(self.config).expanduser()
            return load_settings(source, self.overrides)

        name = named.removeprefix(SCENE_PREFIX)
        source = bundled_config(name)
        overrides = dict(self.overrides)
        if overrides.get("env_path", named) == named:
            overrides["env_path"] = SCENE_PREFIX + scene_of(name)
        return load_settings(source, overrides)
