"""Which files of a repository belong to its run. Anyone may have written their names."""

import re
from collections.abc import Collection

from tiltyard.checkpoints import layout
from tiltyard.evaluation.spaces import SPACES
from tiltyard.hub.card import CARD, PICTURE
from tiltyard.hub.config import INPUTS
from tiltyard.settings.run import WINDOWS_DEVICE

CONFIG_JSON = "config.json"

_NAME = rf'(?!(?i:{WINDOWS_DEVICE}))[^<>:"/\\|?*\x00-\x1f]*[^<>:"/\\|?*\x00-\x1f. ]'
_FOLDER = rf"(?!(?i:{layout.LOGS}/|{re.escape(layout.CONFIGURATION)}/))[^/]+"
_MODEL = r"[^/]+\.(onnx|nn|pt)"
_IN_A_FOLDER = re.compile(
    rf"(?P<behavior>{_FOLDER})/({_MODEL}|{re.escape(layout.EVENTS)}[^/]+)"
    rf"|{INPUTS}/(file-\d+|demos-\d+/\d+\.demo)"
)
_RECORDS = (CARD, PICTURE, layout.STATUS.as_posix(), SPACES.as_posix())


def is_of_the_run(path: str) -> bool:
    """Configs are not: a run folder has more places than one from which a config is obeyed."""
    is_wanted = path in _RECORDS or re.fullmatch(_MODEL, path) or _IN_A_FOLDER.fullmatch(path)
    return bool(is_wanted) and all(re.fullmatch(_NAME, name) for name in path.split("/"))


def outdated(present: Collection[str], pushed: Collection[str]) -> list[str]:
    """What an earlier push left that would pass for part of the new run, and its logs."""
    found = (_IN_A_FOLDER.fullmatch(path) for path in [*present, *pushed])
    behaviors = {each["behavior"] for each in found if each and each["behavior"]}
    models = {name + end for name in behaviors for end in (".onnx", "-best.onnx", "-best.pt")}
    return sorted(
        path
        for path in set(present) - set(pushed)
        if path in (PICTURE, *models)
        or path.startswith(f"{layout.LOGS}/")
        or _IN_A_FOLDER.fullmatch(path)
    )
