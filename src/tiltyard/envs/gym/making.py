"""From --env and --env-args to one environment of another library."""

import ast
import inspect
import json
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from tiltyard.envs.gym.objects import EnvObject
from tiltyard.errors import GameError, SettingsError, TiltyardError
from tiltyard.plugins import import_users_module
from tiltyard.settings.game import OBJECT_PREFIX
from tiltyard.settings.validation import closest

_OURS = Path(__file__).parent
_FORMS = {
    "gym": "gym:ID or gym:MODULE:ID, such as gym:CartPole-v1",
    "pettingzoo": "pettingzoo:MODULE, such as pettingzoo:mpe2.simple_spread_v4",
    "python": "python:MODULE:FACTORY, such as python:my_game:make_env for my_game.py",
}
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def make_environment(name: str, words: Sequence[str], render: bool = False) -> Any:
    """`name` is the value of --env, and `words` are those of --env-args."""
    arguments = read_arguments(words)
    try:
        factory = _factory(name)
        if render and _takes(factory, "render_mode"):
            arguments["render_mode"] = "rgb_array"
        return _call(name, factory, arguments)
    except TiltyardError:
        raise
    except (Exception, SystemExit) as error:
        raise fault(name, "being made", error) from error


def read_name(name: str) -> tuple[str, str, str]:
    """The kind, the module, and the id or factory. What is not given is empty."""
    kind, *parts = name.split(":")
    if name.startswith(OBJECT_PREFIX):
        if not isinstance(name, EnvObject):
            raise SettingsError(
                f"{name} was given from Python as an object, or was left out of a shared run, so "
                "the run cannot make it again. Name the environment with --env."
            )
        return kind, "", ""
    counts = {"gym": (1, 2), "pettingzoo": (1,), "python": (2,)}[kind]
    if len(parts) not in counts or not all(parts):
        raise SettingsError(f"Cannot read --env {name}. Write {_FORMS[kind]}.")
    if len(parts) == 1 and (kind == "gym" or re.fullmatch(r"\w+/[\w-]+", parts[0])):
        return kind, "", parts[0]
    module, *entry = parts
    if module.endswith(".py") or not all(module.split(".")) or {"/", "\\"} & set(module):
        raise SettingsError(
            f"--env {name} has {module!r} where a module's name belongs. Write it as for "
            "`import`: games.maze for games/maze.py under the current folder."
        )
    return kind, module, "".join(entry)


def read_arguments(words: Sequence[str]) -> dict[str, Any]:
    arguments = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not key.isidentifier():
            raise SettingsError(
                f"--env-args has {word!r}, but this environment takes key=value. Everything after "
                "--env-args goes to the environment, so put other flags before it."
            )
        arguments[key] = _value(value)
    return arguments


def _value(text: str) -> Any:
    # Not YAML, for which 1e-3 is text and `no` is false.
    for read in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return _CONSTANTS.get(text.lower(), text)


def _factory(name: str) -> Callable[..., Any]:
    if isinstance(name, EnvObject):
        return name.make
    kind, module, entry = read_name(name)
    if kind == "gym":
        if module:
            _imported(name, module)
        return partial(_make_in_gymnasium, entry)
    if not module:
        return partial(_make_in_pettingzoo, entry)
    wanted = ("parallel_env", "env") if kind == "pettingzoo" else (entry,)
    return _function(name, _imported(name, module), *wanted)


def _make_in_gymnasium(env_id: str, /, **arguments: Any) -> Any:
    try:
        return gymnasium.make(env_id, **arguments)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise SettingsError(
            f"Gymnasium has no environment {env_id!r}. {str(error).strip()}\n"
            f"If a module of yours registers it, write --env gym:MODULE:{env_id}."
        ) from error


def _make_in_pettingzoo(env_id: str, /, **arguments: Any) -> Any:
    import pettingzoo

    if not hasattr(pettingzoo, "make"):
        raise SettingsError(
            f"PettingZoo {pettingzoo.__version__} has no ids such as {env_id!r}. Upgrade it, or "
            f"write {_FORMS['pettingzoo']}."
        )
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    for kind in ("parallel", "aec"):
        try:
            spec = pettingzoo.spec(kind, env_id)
        except PettingZooRegistryError as error:
            problem = str(error)
        else:
            return pettingzoo.make(kind, spec, **arguments)
    raise SettingsError(f"PettingZoo has no environment {env_id!r}. {problem}")


def _imported(name: str, module: str) -> ModuleType:
    try:
        return import_users_module(module, f"--env {name}")
    except SettingsError as missing:
        # Environments' modules carry a version in their names, which goes out of date.
        package, _, wanted = module.rpartition(".")
        folders = getattr(sys.modules.get(package), "__path__", [])
        present = [found.name for found in pkgutil.iter_modules(folders)]
        if guess := closest(wanted, present):
            raise SettingsError(
                f"--env {name} needs the module {module!r}, which {package} lacks. "
                f"Did you mean {package}.{guess}?"
            ) from missing
        raise


def _function(name: str, module: ModuleType, *wanted: str) -> Callable[..., Any]:
    for path in wanted:
        found: Any = module
        for attribute in path.split("."):
            found = getattr(found, attribute, None)
        if callable(found):
            function: Callable[..., Any] = found
            return function
    guess = closest(wanted[0], [key for key, value in vars(module).items() if callable(value)])
    advice = f"Did you mean {guess}?" if guess else f"Write {_FORMS[name.partition(':')[0]]}."
    raise SettingsError(
        f"--env {name} needs a function named {' or '.join(wanted)}, but {module.__name__!r} has "
        f"none. {advice}"
    )


def _takes(factory: Callable[..., Any], key: str) -> bool:
    try:
        inspect.signature(factory).bind_partial(**{key: None})
    except (TypeError, ValueError):
        return False
    return True


def _call(name: str, factory: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return factory(**arguments)
    except TypeError as error:
        # Arguments are often handed on through several calls, so no signature tells in advance.
        problem = str(error).partition(" was raised from")[0]
        if "unexpected keyword argument" in problem or "() missing" in problem:
            raise SettingsError(
                f"{name} cannot be made with the arguments {arguments}: {problem}. "
                "Give those that it takes with --env-args, as key=value."
            ) from error
        raise


def fault(name: str, doing: str, error: BaseException) -> GameError:
    """`doing` completes "failed while ...". Raise the result from `error`."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != _OURS and not frame.filename.startswith("<frozen")
    ]
    what = f"{type(error).__name__}: {error}".rstrip(":. ")
    if not frames:
        return GameError(
            f"{name} does not keep to its library's interface ({what}, while {doing}). Check it "
            "with Gymnasium's check_env or PettingZoo's parallel_api_test."
        )
    return GameError(
        f"{name} failed while {doing}. {what} ({frames[-1].filename}, line {frames[-1].lineno}). "
        "Add --debug for the traceback."
    )
