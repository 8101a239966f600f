"""Pydantic's findings, put in the user's terms."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tiltyard.settings.keys import BEHAVIOR, KEYS, closest, cure_for_unknown
from tiltyard.settings.problems import KeyPath, Report
from tiltyard.settings.section import shown

_WANTED = {
    "greater_than": "a number above {gt}",
    "greater_than_equal": "a number of {ge} or more",
    "less_than": "a number below {lt}",
    "less_than_equal": "a number of {le} or less",
    "multiple_of": "a multiple of {multiple_of}",
    "string_type": "text",
    "string_too_short": "a name",
    "tuple_type": "a list, such as [a, b]",
    "too_short": "a list of {min_length} or more items",
    "too_long": "a list of {max_length} items",
}


@contextmanager
def reporting(report: Report, path: KeyPath) -> Iterator[None]:
    """Turn a failure to validate what lies at `path` into problems of `report`."""
    try:
        yield
    except ValidationError as failure:
        errors = failure.errors()
        for error in errors:
            if not _follows_from_another(error, errors):
                here = (*path, *error["loc"])
                report.reject(here, error["msg"] if report.is_flooded else _explain(error, here))


def needs_keys(value: object) -> str:
    if value is None:
        return "it is empty; indent its keys below it, write {}, or remove it"
    return f"expected keys indented below it, each as `key: value`, but found {shown(value)}"


def _follows_from_another(error: ErrorDetails, errors: list[ErrorDetails]) -> bool:
    if error["type"] == "too_short":  # pydantic counts only the valid items
        here = error["loc"]
        return any(other is not error and other["loc"][: len(here)] == here for other in errors)
    return error["type"] == "default_factory_not_called"


def _is_a_behavior(value: object) -> bool:
    return isinstance(value, dict) and "trainer_type" in value


def _explain(error: ErrorDetails, path: KeyPath) -> str:
    value, context = error["input"], error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden" if path == ("default",):
            return "unknown key; it is now called default_settings"
        case "extra_forbidden" if len(path) == 1 and _is_a_behavior(value):
            return "unknown key; if it names a behaviour, put it under `behaviors:`"
        case "model_type" if path[:-1] == ("behaviors",) and path[-1] in KEYS[BEHAVIOR]:
            return "this key must be indented below the behaviour's name"
        case "extra_forbidden":
            return f"unknown key; {cure_for_unknown(path)}"
        case "missing":
            return "it is missing; add it"
        case "value_error":
            return str(context["error"])
        case "model_type" | "dict_type":
            return needs_keys(value)
        case "enum":
            choices = re.findall(r"'(\w+)'", context["expected"])
            guess = closest(str(value), choices, cutoff=0.6)
            question = f"; did you mean {guess}?" if guess else ""
            return f"{shown(value)} is not one of {', '.join(choices)}{question}"
        case kind if kind in _WANTED:
            bounds = {name: str(bound).removesuffix(".0") for name, bound in context.items()}
            return f"give {_WANTED[kind].format(**bounds)}, not {shown(value)}"
    return error["msg"]
