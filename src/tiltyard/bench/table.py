"""The results as text."""

import textwrap
from collections.abc import Sequence
from typing import Any

from tiltyard.bench.matrix import OURS, PEER
from tiltyard.bench.rows import Row, record_of, varying_axes

_COUNTED_AXES = ("threads", "num_envs", "num_collectors", "num_learners")
_TIMERS = {"environment": "environment", "acting": "acting", "update": "updates"}


def table_of(rows: Sequence[Row]) -> str:
    """With a note for each row that has no figures, or figures that mislead."""
    axes, records = varying_axes(rows), [record_of(row, rows) for row in rows]
    has_peer = any(row.cell.program == PEER for row in rows)
    headings = [_heading(name) for name in axes] + ["steps/s", "spread"] + ["x peer"] * has_peer
    headings += ["total s", *(f"{name} s (n)" for name in _TIMERS.values()), "gradient steps", "MB"]
    lines = [headings]
    for record in records:
        figures = _figures(record, has_peer) if record["status"] == "ok" else [record["status"]]
        line = [str(record[name]) or "-" for name in axes] + figures
        lines.append(line + [""] * (len(headings) - len(line)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = [
        "  ".join(
            cell.ljust(width) if index < len(axes) else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    ]
    notes = [
        f"{label_of(row, rows)}: {textwrap.indent(note, '    ').lstrip()}"
        for row, record in zip(rows, records, strict=True)
        if (note := _note(record))
    ]
    return "\n".join([*text, *([""] if notes else []), *notes])


def label_of(row: Row, rows: Sequence[Row], with_program: bool = True) -> str:
    place, words = row.cell.axes, []
    for name in varying_axes(rows):
        value = place[name]
        if name == "program" or value == "":
            continue
        needs_name = name in _COUNTED_AXES or value == "auto"
        words.append(f"{_heading(name)} {value}" if needs_name else str(value))
    if with_program and row.cell.program != OURS:
        words.append(row.cell.program)
    return ", ".join(words)


def _heading(axis: str) -> str:
    return axis.removeprefix("num_")


def _figures(record: dict[str, Any], has_peer: bool) -> list[str]:
    rate, ratio = record["steps_per_second"], record["times_peer"]
    spread = (record["fastest"] - record["slowest"]) / rate
    return [
        f"{rate:,.0f}",
        f"{spread:.0%}" if record["repeats"] > 1 else "-",
        *([f"{ratio:.1f}" if ratio else "-"] if has_peer else []),
        f"{record['seconds']:.2f}",
        *(f"{record[f'{name}_seconds']:.2f} ({record[f'{name}_count']:,})" for name in _TIMERS),
        f"{record['gradient_steps']:,}",
        f"{record['peak_megabytes']:,.0f}",
    ]


def _note(record: dict[str, Any]) -> str | None:
    if record["status"] != "ok":
        return f"{record['status']}. {record['reason']}"
    if not record["gradient_steps"]:
        return "it ended before its first update, so the rate is too high. Raise --steps."
    return None
