"""From a config and keyword arguments to settings."""

import os
from collections.abc import Mapping
from typing import Any

from tiltyard.envs.configs import settings_for
from tiltyard.errors import SettingsError
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.game import as_words
from tiltyard.settings.keys import closest
from tiltyard.settings.overrides import OVERRIDABLE, flag_of
from tiltyard.settings.run import RunSettings

Config = str | os.PathLike[str] | Mapping[str, Any] | RunSettings | None

_KEYS = {flag_of(key).removeprefix("--").replace("-", "_"): key for key in OVERRIDABLE}
# The others size a buffer or a network, or count as a debt of gradient steps.
_TUNABLE = {"learning_rate", "beta", "epsilon", "lambd", "num_epoch", "tau"}
_TUNABLE |= {"learning_rate_schedule", "beta_schedule", "epsilon_schedule"}


def load_settings(config: Config = None, **flags: Any) -> RunSettings:
    """Read and check a YAML file or a dict of the same shape, without starting anything.

    `flags` are those of `tiltyard train`, with underscores, and they beat the config.
    """
    if isinstance(config, RunSettings):
        if not flags:
            return config
        config = config.as_written()
    source = os.fspath(config) if isinstance(config, os.PathLike) else config
    return settings_for(
        source, dict(_override(*flag) for flag in flags.items() if flag[1] is not None)
    )


def retuned(settings: RunSettings, behavior: str | None, changes: Mapping[str, Any]) -> RunSettings:
    """With no `behavior`, each gets the changes that its trainer knows."""
    if fixed := sorted(changes.keys() - _TUNABLE):
        raise SettingsError(
            f"{', '.join(fixed)} cannot change in an open Trainer, where only these can: "
            f"{', '.join(sorted(_TUNABLE))}. For others, start a new Trainer with resume=True."
        )
    unused = set(changes)

    def changed(name: str, old: BehaviorSettings) -> BehaviorSettings:
        keys = old.hyperparameters.model_dump(mode="json")
        known = {key: value for key, value in changes.items() if key in keys}
        unused.difference_update(known)
        entry = {"trainer_type": old.trainer_type, "hyperparameters": keys | known}
        (new,) = settings_for({"behaviors": {name: entry}}, {}).behaviors.values()
        return old.replace(hyperparameters=new.hyperparameters)

    names = settings.behaviors if behavior is None else [behavior]
    behaviors = {name: changed(name, settings.for_behavior(name)) for name in names}
    settings = settings.replace(behaviors=settings.behaviors | behaviors)
    if behavior is None and settings.default_settings:
        settings = settings.replace(default_settings=changed("any", settings.default_settings))
    if unused:
        raise SettingsError(f"This trainer_type has no {', '.join(sorted(unused))}.")
    return settings


def _override(flag: str, value: Any) -> tuple[str, Any]:
    if flag not in _KEYS:
        guess = closest(flag, list(_KEYS))
        advice = f"Did you mean {guess}?" if guess else "`tiltyard train --help` lists the flags."
        raise SettingsError(f"There is no argument {flag!r}. {advice}")
    if flag == "env_args":
        value = as_words(value)
    return _KEYS[flag], os.fspath(value) if isinstance(value, os.PathLike) else value
