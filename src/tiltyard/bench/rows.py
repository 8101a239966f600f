"""A cell with its measurements so far."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from statistics import median, median_low
from typing import Any

from tiltyard.bench.figures import Figures
from tiltyard.bench.matrix import OURS, PEER, Cell

_SHARED_AXES = ("game", "trainer", "link", "device", "num_envs")


class Status(StrEnum):
    OK = "ok"
    NA = "na"  # it cannot run here
    FAILED = "failed"


@dataclass
class Row:
    cell: Cell
    status: Status = Status.OK
    reason: str | None = None
    placement: str | None = None
    runs: list[Figures] = field(default_factory=list)

    @property
    def is_measured(self) -> bool:
        return self.status is Status.OK and bool(self.runs)

    @property
    def has_outcome(self) -> bool:
        return self.status is not Status.OK or bool(self.runs)

    @property
    def rates(self) -> list[float]:
        return [run.steps_per_second for run in self.runs]

    @property
    def rate(self) -> float:
        return median(self.rates)


def record_of(row: Row, rows: Sequence[Row]) -> dict[str, Any]:
    """One line of the results: each figure is the median of the repeats, or None."""
    figures: dict[str, Any] = dict.fromkeys(
        ["steps_per_second", "slowest", "fastest", "times_peer", *(f.name for f in fields(Figures))]
    )
    if row.is_measured:
        runs = [asdict(run) for run in row.runs]
        for name, value in runs[0].items():
            middle = median_low if isinstance(value, int) else median
            figures[name] = middle(run[name] for run in runs)
        figures |= {"slowest": min(row.rates), "fastest": max(row.rates)}
        figures["times_peer"] = _times_peer(row, rows)
    state = {"status": row.status.value, "repeats": len(row.runs)}
    return {**row.cell.axes, **state, **figures, "placement": row.placement, "reason": row.reason}


def varying_axes(rows: Sequence[Row]) -> list[str]:
    """Those that tell the rows apart, and always the game and the trainer."""
    places = [row.cell.axes for row in rows]
    return [
        name
        for name in places[0]
        if name in ("game", "trainer") or len({place[name] for place in places} - {""}) > 1
    ]


def _times_peer(row: Row, rows: Sequence[Row]) -> float | None:
    ours = row.cell.axes
    for other in rows if row.cell.program == OURS else ():
        theirs = other.cell.axes
        is_alike = all(ours[name] == theirs[name] for name in _SHARED_AXES)
        if other.cell.program == PEER and other.is_measured and is_alike:
            return row.rate / other.rate
    return None
