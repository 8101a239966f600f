"""What all kinds of file are described with."""

from collections.abc import Iterator
from typing import Any

from tiltyard.metrics.console import one_line
from tiltyard.specs import ActionSpec

Figures = dict[str, Any]  # holds only what JSON can


def action_figures(actions: ActionSpec) -> Figures:
    return {"continuous_size": actions.continuous, "discrete_branches": list(actions.branches)}


def as_text(figures: Figures) -> str:
    return "\n".join(_lines(figures, ""))


def _lines(figures: Figures, indent: str) -> Iterator[str]:
    for key, value in figures.items():
        label = f"{indent}{one_line(str(key))}:"
        if value and isinstance(value, dict):
            yield label
            yield from _lines(value, indent + "  ")
        else:
            yield f"{label} {_value(value)}"


def _value(value: object) -> str:
    match value:
        case None | {}:
            return "none"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case list():
            return f"[{', '.join(map(_value, value))}]"
    return one_line(str(value)) or '""'
