"""What was typed, and the settings that it stands for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tiltyard.envs.configs import settings_for
from tiltyard.settings.run import RunSettings


@dataclass(frozen=True)
class Arguments:
    config: str | None
    overrides: Mapping[str, Any]
    json: bool

    def logged_settings(self, start_logging: Callable[[bool], None]) -> RunSettings:
        """Reading them may log warnings, and only they tell for sure whether to debug."""
        start_logging("debug" in self.overrides)
        settings = self.settings()
        start_logging(settings.debug)
        return settings

    def settings(self) -> RunSettings:
        return settings_for(self.config, self.overrides)
