"""Finding code that is not ours: the user's own, by import path or entry point, and extras."""

import importlib.util
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from tiltyard.errors import SettingsError


def require_installed(module: str, package: str, asker: str) -> None:
    """For an optional library. `package` is what pip calls it, and `asker` is what needs it."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:  # a mere folder, such as the one that wandb logs to
        raise SettingsError(f"{asker} needs {module}. Install it: pip install {package}")


def import_users_module(module: str, asker: str) -> ModuleType:
    """It may also lie in the current folder. `asker` is the flag or key that names it."""
    # Last, so that no file of the user's hides a module that the trainer has yet to import.
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, but one that it needs is not
        raise SettingsError(
            f"{asker} needs the module {module!r}, which is neither installed nor in the "
            f"current folder ({folder}). Install it, or start from the folder that holds it."
        ) from error


def is_entry_point(name: str, group: str) -> bool:
    """Whether `load_plugin` would load what the user has installed for that very purpose."""
    return ":" not in name and name in entry_points(group=group).names


def load_plugin(name: str, group: str, key: str) -> Any:
    """`name` is MODULE:NAME, or an entry point of `group`. `key` is the setting that holds it."""
    module, _, attribute = name.partition(":")
    if attribute and all(part.isidentifier() for part in module.split(".")):
        found = getattr(import_users_module(module, f"{key}: {name}"), attribute, None)
        if not callable(found):
            raise SettingsError(
                f"{key}: the module {module!r} has no class or function {attribute!r}."
            )
        return found
    installed = entry_points(group=group)
    if name not in installed.names:
        raise SettingsError(
            f"{key}: {name!r} is neither MODULE:NAME nor an entry point of the group {group} "
            f"(installed: {', '.join(sorted(installed.names)) or 'none'})."
        )
    return installed[name].load()
