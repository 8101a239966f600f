"""Flags as Python's arguments: their names, and errors that speak of them."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tiltyard.algorithms.registry import TRAINERS
from tiltyard.errors import TiltyardError
from tiltyard.settings.game import ImageOrder
from tiltyard.settings.overrides import OVERRIDABLE, SET, TRACK, flag_of
from tiltyard.settings.run import Backend

_P = ParamSpec("_P")
_T = TypeVar("_T")

# The key that each argument has among the overrides.
ARGUMENTS = {flag_of(key).removeprefix("--").replace("-", "_"): key for key in OVERRIDABLE}
ARGUMENTS |= {"overrides": SET, "track": TRACK}

_OF_EVALUATE = ("episodes", "video", "encoder")
_CHOICES = "|".join([*TRAINERS, *Backend, *ImageOrder, "cuda"])
# A name such as gym:ID, a number, a word in capitals, or one of a setting's choices.
_VALUE = rf"[\w.]+:[^\s,]*[^\s,.]|\d+\b|[A-Z]+\b|(?:{_CHOICES})\b"
# Commands in backticks and words in quotes are not advice to the caller, so they stay.
_MENTION = re.compile(
    r"`[^`\n]*`|(?<!\w)'[^'\n]*'(?!\w)|--set (?P<key>.+?)(?=: )"
    rf"|(?<![^\s(])--(?P<flag>[a-z]+(?:-[a-z]+)*)(?![\w=/\\-])(?: (?P<value>{_VALUE}))?"
)
# Python shows tracebacks anyway, and has no order of words.
_OF_A_SHELL = re.compile(
    r"(?:; |(?<=\.) )(?:Add |Everything after )?--(?:debug|env-args goes).*?\."
)


def naming_arguments(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For what users call. Errors are written for the command, and reworded on their way out."""

    @functools.wraps(function)
    def called_from_python(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except TiltyardError as error:
            error.args = tuple(in_python(a) if isinstance(a, str) else a for a in error.args)
            raise

    return called_from_python


def in_python(message: str) -> str:
    message = _OF_A_SHELL.sub(lambda found: "." if found[0][0] == ";" else "", message)
    return _MENTION.sub(_as_argument, re.sub(r"\AThe command line", "The call", message))


def _as_argument(found: re.Match[str]) -> str:
    if found["key"]:
        return f"overrides[{found['key']!r}]"
    name, value = (found["flag"] or "").replace("-", "_"), found["value"]
    if name not in (*ARGUMENTS, *_OF_EVALUATE):
        return found[0]  # a player's own, for one
    field = OVERRIDABLE.get(ARGUMENTS.get(name, ""))
    if field and field[1].annotation is bool:
        return f"`{name}=True`" + (f" {value}" if value else "")
    if value is None:
        return f"`{name}`"
    return f"`{name}={value if value.isdecimal() else repr(value)}`"
