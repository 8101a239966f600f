"""Flags of older releases that have no key in a config."""

import os
from pathlib import Path

from pydantic import Field

from tiltyard.errors import SettingsError
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import Int, Section, Text, local_path

_LAST_PORT = 65535


class OldFlags(Section):
    curriculum: Text | None = Field(
        default=None, min_length=1, description="A curriculum file, or a folder of them."
    )
    sampler: Text | None = Field(default=None, min_length=1, description="A sampler file.")
    slow: bool = Field(default=False, description="An old name of --play.")
    worker_id: Int | None = Field(default=None, ge=0, description="A number to add to base_port.")
    docker_target_name: Text | None = Field(
        default=None,
        min_length=1,
        description="Take the paths of the config, the build and the results from /NAME.",
    )

    def find(self, path: Path | str) -> Path:
        """Where a path that was typed leads."""
        path = Path(os.path.expanduser(local_path(str(path))))  # noqa: PTH111 (Path's may raise)
        return Path("/", self.docker_target_name, path) if self.docker_target_name else path

    def apply(self, settings: RunSettings) -> RunSettings:
        env, checkpoints = settings.env_settings, settings.checkpoint_settings
        if self.worker_id is not None:
            if (port := env.base_port + self.worker_id) > _LAST_PORT:
                raise SettingsError(
                    f"--worker-id {self.worker_id} leads to port {port}, but the last port is "
                    f"{_LAST_PORT}. Leave it out, and the players will take free ports."
                )
            env = env.replace(base_port=port)
        if self.docker_target_name:
            checkpoints = checkpoints.replace(results_dir=str(self.find(checkpoints.results_dir)))
            if env.env_path and env.is_unity:
                env = env.replace(env_path=str(self.find(env.env_path)))
        return settings.replace(env_settings=env, checkpoint_settings=checkpoints)
