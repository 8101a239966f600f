"""The fastest flags for the user's own game."""

from collections.abc import Sequence

from tiltyard.bench.matrix import OURS, Cell
from tiltyard.bench.rows import Row
from tiltyard.runtime.machine import usable_cores
from tiltyard.settings.overrides import flag_of

_CLEAR_GAIN = 1.05


def fastest(rows: Sequence[Row]) -> Row | None:
    """A later row, which asks for more, must win by more than the noise."""
    best = None
    for row in rows:
        is_candidate = row.cell.is_own and row.cell.program == OURS and row.is_measured
        if is_candidate and (not best or row.rate > max(_CLEAR_GAIN * best.rate, *best.rates)):
            best = row
    return best


def refinements(rows: Sequence[Row]) -> list[Cell]:
    """Changes to the best number of environments that can pay, each to be tried by itself."""
    best = fastest(rows)
    if best is None or usable_cores() == 1:
        return []
    place, changes = best.cell.axes, []
    if place["num_collectors"] == "auto" and best.cell.settings.env_settings.num_envs > 1:
        changes.append({"num_collectors": 2})
    if place["threads"] == "auto":
        changes.append({"threads": 1})
    return [best.cell.with_flags(change) for change in changes]


def flags_of(row: Row) -> list[str]:
    return [
        word
        for key, value in row.cell.flags.items()
        if (key, value) != ("threads", "auto")  # which `train` does not take
        for word in (flag_of(key), str(value))
    ]


def advice_for(rows: Sequence[Row]) -> str | None:
    best = fastest(rows)
    if best is None:
        return None
    first = next(row for row in rows if fastest([row]))
    gain = (
        "" if best is first else f", {best.rate / first.rate:.1f} times the rate of the first row"
    )
    return f"Fastest flags ({best.rate:,.0f} steps/s{gain}): {' '.join(flags_of(best)) or 'none'}"
