"""A caller's actions, checked: Unity would take wrong ones without a word."""

from typing import Any

import numpy as np

from tiltyard.errors import TiltyardError
from tiltyard.specs import ActionSpec, Array
from tiltyard.steps import Actions


class StepError(TiltyardError, ValueError):
    """`step` was given wrong actions, or was called at the wrong time. The game has not moved."""


def checked_actions(behavior: str, spec: ActionSpec, rows: int, given: Any) -> Actions:
    """`given` is one array, or for a behaviour with both kinds, (continuous, discrete)."""
    if hasattr(given, "continuous"):
        continuous, discrete = given.continuous, given.discrete
    elif spec.continuous and spec.branches:
        continuous, discrete = both_kinds(behavior, given)
    else:
        continuous = discrete = given

    continuous = _table(behavior, "continuous", continuous, (rows, spec.continuous))
    if spec.continuous and not np.isfinite(continuous).all():
        wrong = continuous[~np.isfinite(continuous)][0]
        raise StepError(f"A continuous action for {behavior!r} is {wrong}. Give finite numbers.")
    discrete = _table(behavior, "discrete", discrete, (rows, len(spec.branches)))
    if spec.branches:
        is_choice = (discrete >= 0) & (discrete < spec.branches) & (discrete == discrete.round())
        if not is_choice.all():
            row, branch = np.argwhere(~is_choice)[0]
            raise StepError(
                f"The action for branch {branch} of {behavior!r} is {discrete[row, branch]:g}. "
                f"Give a whole number from 0 to {spec.branches[branch] - 1}."
            )
    return Actions(continuous, discrete.astype(np.int32))


def both_kinds(behavior: str, given: Any) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise StepError(
            f"{behavior!r} has both kinds of action, so give a pair: (continuous, discrete)."
        )
    return given[0], given[1]


def _table(behavior: str, kind: str, given: Any, shape: tuple[int, int]) -> Array:
    rows, columns = shape
    if not columns:
        return np.empty(shape, np.float32)
    try:
        # Indices stay exact in doubles, even those of flattened branches.
        table = np.asarray(given, np.float32 if kind == "continuous" else np.float64)
    except (TypeError, ValueError) as problem:
        raise StepError(f"The {kind} actions for {behavior!r} are no array: {problem}") from None
    if table.shape == shape:
        return table
    if table.shape == (rows,) and (columns == 1 or not rows):
        return table.reshape(shape)
    raise StepError(
        f"The {kind} actions for {behavior!r} have the shape {table.shape}. Give {shape}: "
        f"a row of {columns} for each agent."
    )
