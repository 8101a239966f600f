"""Which config a run reads: the user's, the run's own, or the one that its game brings."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tiltyard.envs.scenes import bundled_config, scene_of
from tiltyard.errors import SettingsError
from tiltyard.settings.arguments import ARGUMENTS
from tiltyard.settings.assignments import with_early_flags
from tiltyard.settings.game import GYM_PREFIXES, SCENE_PREFIX, as_words
from tiltyard.settings.load import load_settings, settings_of_resumed_run
from tiltyard.settings.run import RunSettings
from tiltyard.settings.validation import require_known


def settings_for(
    config: str | Path | Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
    may_import: bool = True,
) -> RunSettings:
    """How every run gets its settings. `config` may also name a scene or a Gymnasium game.

    Without `may_import`, no module is imported for the sake of a config's Gymnasium defaults.
    """
    overrides = with_early_flags(overrides)
    if config is None and (saved := settings_of_resumed_run(_naming_the_game(overrides))):
        return saved
    named = overrides.get("env_path") if config is None else config
    if isinstance(named, str) and named.startswith(GYM_PREFIXES):
        config, overrides, may_import = {}, {"env_path": named, **overrides}, True
        if not str(overrides["env_path"]).startswith(GYM_PREFIXES):
            raise SettingsError(
                f"--env is {overrides['env_path']}, but another environment stands in the place "
                "of the config. Leave out one of them."
            )
    if not (isinstance(named, str) and named.startswith(SCENE_PREFIX)):
        if isinstance(config, str | Path):
            config = Path(os.path.expanduser(config))  # noqa: PTH111 (Path's raises on ~x.yaml)
        complete = partial(_with_gym_defaults, overrides=overrides, may_import=may_import)
        return load_settings(config, overrides, complete=complete)

    source = bundled_config(named.removeprefix(SCENE_PREFIX))
    if overrides.get("env_path", named) == named:
        overrides = {**overrides, "env_path": game_of(named)}
    return load_settings(source, overrides)


def settings_for_game(config: str | None, overrides: Mapping[str, Any]) -> RunSettings:
    """The same for a look at a game, where it is no mistake to have no config yet."""
    brings_its_own = str(overrides.get("env_path")).startswith((SCENE_PREFIX, *GYM_PREFIXES))
    has_config = config is not None or brings_its_own
    return settings_for(config if has_config else {"default_settings": {}}, overrides)


def overrides_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """From Python's keyword arguments, of which None is not given."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given:
        require_known(
            name, ARGUMENTS, "There is no argument", "`tiltyard train --help` lists the flags."
        )
    return {ARGUMENTS[name]: _as_typed(name, value) for name, value in given.items()}


def is_object(env: object) -> bool:
    """Whether it is an environment, or a function that makes one."""
    return callable(env) or hasattr(env, "step")


def _as_typed(name: str, value: Any) -> Any:
    if name == "env" and is_object(value):
        from tiltyard.envs.gym.objects import EnvObject

        return EnvObject.of(value)
    if name == "env_args":
        return as_words(value)
    if name == "track" and isinstance(value, str):
        return [value]
    if name == "overrides" and not isinstance(value, Mapping):
        raise SettingsError('`overrides` takes a dict, such as {"hyperparameters.beta": 0.01}.')
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def game_of(env_path: str) -> str:
    """A bundled config's name, such as scene:ball-sac, stands for its scene."""
    return scene_of(env_path) if env_path.startswith(SCENE_PREFIX) else env_path


def _naming_the_game(overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    path = overrides.get("env_path")
    return {**overrides, "env_path": game_of(path)} if isinstance(path, str) else overrides


def _with_gym_defaults(
    written: dict[str, Any], overrides: Mapping[str, Any], may_import: bool
) -> dict[str, Any]:
    section = written.get("env_settings", {})
    if not isinstance(section, dict):
        return written  # validation reports it
    naming = {key: overrides.get(key, section.get(key)) for key in ("env_path", "env_args")}
    if not str(naming["env_path"]).startswith(GYM_PREFIXES):
        return written
    from tiltyard.envs.gym.defaults import with_defaults

    return with_defaults(written, load_settings({}, naming).env_settings, may_import)
