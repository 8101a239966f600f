"""Where the value of each flag goes in a config."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field
from pydantic.fields import FieldInfo

from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import BehaviorSettings, for_trainer, trainer_of
from tiltyard.settings.document import ProblemReport
from tiltyard.settings.game import FOR_WATCHING, EngineSettings, EnvSettings
from tiltyard.settings.network import NetworkSettings
from tiltyard.settings.run import (
    CheckpointSettings,
    DistributedSettings,
    RunSettings,
    TorchSettings,
)
from tiltyard.settings.section import Int, KeyPath, Section, Text, local_path
from tiltyard.settings.validation import reporting, require_known

_LAST_PORT = 65535
EVERY_BEHAVIOR = "behaviors"
OLD_FLAGS = "old_flags"  # no section of a config
# Two flags that are no setting's own. The first holds values by dotted key, the second names.
SET, TRACK = "set", "track"
TRACKERS = ("wandb", "mlflow")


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


_RUN_SECTIONS: dict[str, type[Section]] = {
    "checkpoint_settings": CheckpointSettings,
    "env_settings": EnvSettings,
    "engine_settings": EngineSettings,
    "torch_settings": TorchSettings,
    "distributed_settings": DistributedSettings,
    OLD_FLAGS: OldFlags,
}
_IRREGULAR_FLAGS = {
    "env_path": "--env",
    "trainer_type": "--trainer",
    "device": "--torch-device",
    "load_model": "--load",
    "train_model": "--train",
    "checkpoint_interval": "--save-freq",
}

# Each key that a flag can set: the sections that lead to it, and its definition.
OVERRIDABLE: dict[str, tuple[tuple[str, ...], FieldInfo]] = {
    **{
        key: ((section,), field)
        for section, model in _RUN_SECTIONS.items()
        for key, field in model.model_fields.items()
    },
    **{
        key: ((EVERY_BEHAVIOR,), BehaviorSettings.model_fields[key])
        for key in (
            "trainer_type",
            "max_steps",
            "stop_at_reward",
            "checkpoint_interval",
            "keep_checkpoints",
        )
    },
    "deterministic": (
        (EVERY_BEHAVIOR, "network_settings"),
        NetworkSettings.model_fields["deterministic"],
    ),
    "debug": ((), RunSettings.model_fields["debug"]),
}


def flag_of(key: str) -> str:
    return _IRREGULAR_FLAGS.get(key, "--" + key.replace("_", "-"))


def old_flags_in(overrides: Mapping[str, Any]) -> OldFlags:
    typed = {key: value for key, value in overrides.items() if key in OldFlags.model_fields}
    report = ProblemReport("", flags={(key,): flag_of(key) for key in typed})
    with reporting(report, ()):
        flags = OldFlags.model_validate(typed)
    report.raise_problems()
    return flags


def apply_overrides(
    written: dict[str, Any], overrides: Mapping[str, Any], report: ProblemReport
) -> dict[str, Any]:
    """Write typed values into a config before it is checked, so that derived values follow."""
    if overrides.get("load_model"):
        overrides = {**overrides, "resume": True}
    if overrides.get("play") or overrides.get("slow"):
        overrides = {**FOR_WATCHING, **overrides, "play": True}
    if "checkpoint_interval" in overrides:  # or the file's even_checkpoints would beat the flag
        for path in _places("checkpoint_interval", written):
            written = _with_value(written, (*path[:-1], "even_checkpoints"), False)
    for key, value in overrides.items():
        if key in (SET, TRACK):
            continue
        require_known(key, OVERRIDABLE, "There is no setting")
        for path in _places(key, written):
            if key == "trainer_type":
                written = with_trainer(written, path[:-1], trainer_of({key: value}))
            else:
                written = _with_value(written, path, value)
            report.flags[path] = flag_of(key)
    return written


def with_trackers(written: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    for name in names:
        require_known(name, TRACKERS, "--track knows no", f"Choose {' or '.join(TRACKERS)}.")
    listed = written.get("stats_writers", [])
    if not (names and isinstance(listed, list)):
        return written  # validation reports it
    added = [name for name in dict.fromkeys(names) if name not in listed]
    return written | {"stats_writers": listed + added}


def with_trainer(written: dict[str, Any], owner: KeyPath, trainer: str) -> Any:
    """Change the defaults last, so that a behaviour still sees them as they were written."""
    defaults = written.get("default_settings")
    keys = written["behaviors"][owner[1]] if owner[1:] else defaults
    if not isinstance(keys, dict):
        return written  # validation reports it
    inherited = defaults if isinstance(defaults, dict) else {}
    return _with_value(written, owner, for_trainer(keys, inherited, trainer))


def _places(key: str, written: dict[str, Any]) -> list[KeyPath]:
    sections, _ = OVERRIDABLE[key]
    if sections == (OLD_FLAGS,):
        return []
    if sections[:1] != (EVERY_BEHAVIOR,):
        return [(*sections, key)]
    return [(*owner, *sections[1:], key) for owner in behavior_places(written)]


def behavior_places(written: dict[str, Any]) -> list[KeyPath]:
    listed = written.get("behaviors")
    owners: list[KeyPath] = [("behaviors", n) for n in listed] if isinstance(listed, dict) else []
    if written.get("default_settings") is not None:
        owners.append(("default_settings",))
    return owners


def _with_value(section: Any, path: KeyPath, value: Any) -> Any:
    if not path:
        return value
    if not isinstance(section, dict):
        return section  # validation reports it
    return section | {path[0]: _with_value(section.get(path[0], {}), path[1:], value)}
