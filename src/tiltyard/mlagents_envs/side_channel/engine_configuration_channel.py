"""The channel for the engine's settings."""

from typing import Any, NamedTuple, Self

from tiltyard.errors import SettingsError
from tiltyard.mlagents_envs.exception import UnitySideChannelException
from tiltyard.unity import side_channels


class EngineConfig(NamedTuple):
    """None leaves a setting as it is."""

    width: int | None
    height: int | None
    quality_level: int | None
    time_scale: float | None
    target_frame_rate: int | None
    capture_frame_rate: int | None

    @classmethod
    def default_config(cls) -> Self:
        return cls(
            80, 80, quality_level=1, time_scale=20.0, target_frame_rate=-1, capture_frame_rate=60
        )


class EngineConfigurationChannel(side_channels.EngineConfigurationChannel):
    def set_configuration(self, config: EngineConfig) -> None:
        self.set_configuration_parameters(*config)

    def set_configuration_parameters(self, *values: Any, **named: Any) -> None:
        try:
            super().set_configuration_parameters(*values, **named)
        except SettingsError as error:
            raise UnitySideChannelException(str(error)) from None
