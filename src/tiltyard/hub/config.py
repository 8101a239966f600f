"""The part of a config that may go from one person's machine to another's.

One filter serves both ways, since what tells of the sender's machine is also what would act on the
receiver's. It lists what stays, so that a section that is added later stays behind.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from tiltyard.envs.scenes import SCENES
from tiltyard.settings.game import OBJECT_PREFIX, EnvSettings
from tiltyard.settings.run import RunSettings
from tiltyard.settings.section import KeyPath, dotted

INPUTS = "inputs"  # the folder of the demonstrations and other files that a config names
ANY_BUILD = "--env PATH/TO/THE/BUILD"

# For a Gymnasium game that is left out. With no env_path, the run would pass for the Editor's.
_UNNAMED = f"{OBJECT_PREFIX}unnamed"
_SHARED_SECTIONS = ("default_settings", "behaviors", "environment_parameters", "engine_settings")
_OF_ANY_GAME = {"seed", "num_areas", "image_order", "timeout_wait"}
_OF_A_KNOWN_GAME = {"env_path", "env_args", "num_envs"}
_GYM_ID = re.compile(r"gym:([\w-]+/)?[\w.-]+")  # a second colon would name a module
_PLAIN_ARGUMENT = re.compile(r"\w+=([+-]?\d+\.?\d*(e[+-]?\d+)?|true|false)", re.IGNORECASE)


@dataclass
class SharedConfig:
    data: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, object] = field(default_factory=dict)  # by the key's dotted place
    # The paths as they were written, and their names under INPUTS.
    demonstrations: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)

    @property
    def game(self) -> str:
        """The flags that name it, with words in capitals for what is left to the user."""
        env = self.data["env_settings"]
        if "env_path" not in env:
            return ANY_BUILD
        if env["env_path"] == _UNNAMED:
            return "--env python:MODULE:FACTORY"
        arguments = ["--env-args", *env["env_args"]] if env.get("env_args") else []
        return " ".join(["--env", env["env_path"], *arguments])


def shared_config(
    settings: RunSettings, run: PurePath, keeps_encoder: Callable[[str], bool]
) -> SharedConfig:
    """Every path that stays leads into the folder `run`."""
    # With none of our own keys added, which mlagents-learn would refuse in a run of its own.
    given = settings.as_given()
    for name, behavior in settings.behaviors.items():
        given["behaviors"][name]["trainer_type"] = behavior.trainer_type
    shared = SharedConfig({key: given[key] for key in _SHARED_SECTIONS if key in given})

    def relocated(path: str, names: dict[str, str], kind: str) -> str:
        name = names.setdefault(path, f"{kind}-{len(names) + 1}")
        return (run / INPUTS / name).as_posix()

    for place, keys, key in _texts(shared.data, ()):
        if key == "demo_path":
            keys[key] = relocated(keys[key], shared.demonstrations, "demos")
        elif key == "file":
            keys[key] = relocated(keys[key], shared.files, "file")
        elif key == "init_path" or (key == "encoder" and not keeps_encoder(keys[key])):
            shared.left_out[dotted(place)], keys[key] = keys[key], None

    changed = settings.changed_from(None)
    env = changed.get("env_settings", {})
    kept = _OF_ANY_GAME | (_OF_A_KNOWN_GAME if _is_known(settings.env_settings) else set())
    shared.data["env_settings"] = {key: env.pop(key) for key in sorted(kept & env.keys())}
    if settings.env_settings.is_gym and "env_path" not in kept:
        shared.data["env_settings"]["env_path"] = _UNNAMED
        if env["env_path"] == _UNNAMED:
            del env["env_path"]
    for section in changed.keys() - {*_SHARED_SECTIONS, "checkpoint_settings"}:
        if isinstance(value := changed[section], dict):
            shared.left_out |= {dotted((section, key)): value[key] for key in value}
        else:
            shared.left_out[section] = value
    return shared


def _is_known(env: EnvSettings) -> bool:
    """Whether it is a built-in scene or an id of Gymnasium's, with no text among its arguments."""
    is_named = env.scene in SCENES or _GYM_ID.fullmatch(env.env_path or "")
    return bool(is_named) and all(map(_PLAIN_ARGUMENT.fullmatch, env.env_args or ()))


def _texts(data: Any, place: KeyPath) -> Iterator[tuple[KeyPath, dict[str, Any], str]]:
    """The place, the mapping and the key of each value that is text."""
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from _texts(item, (*place, index))
    elif isinstance(data, dict):
        for key, value in data.items():
            if isinstance(value, str):
                yield (*place, key), data, key
            else:
                yield from _texts(value, (*place, key))
