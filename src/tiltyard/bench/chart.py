"""The rates as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from tiltyard.bench.matrix import OURS, PEER
from tiltyard.bench.rows import Row, record_of
from tiltyard.bench.table import label_of
from tiltyard.judging.writing import writing

_COLORS = {OURS: "C0", PEER: "0.7"}
_ROW_INCHES = 0.25


def save_chart(rows: Sequence[Row], path: Path) -> None:
    with writing(path) as stream, matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        draw(rows).savefig(stream, format="png", dpi=110)


def draw(rows: Sequence[Row]) -> Figure:
    has_peer = any(row.cell.program == PEER for row in rows)
    height = 0.7 + 0.3 * has_peer + _ROW_INCHES * len(rows)
    figure = Figure(figsize=(7, height), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        end, text = 0.0, row.status.value
        if row.is_measured:
            end, text = max(row.rates), f"{row.rate:,.0f}"
            axes.barh(place, row.rate, height=0.72, color=_COLORS[row.cell.program])
            axes.hlines(place, min(row.rates), end, color="black", linewidth=1)
            if ratio := record_of(row, rows)["times_peer"]:
                text += f" ({ratio:.1f}x)"
        axes.annotate(text, (end, place), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [label_of(row, rows, with_program=False) for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlim(0, 1.25 * max((max(row.rates) for row in rows if row.is_measured), default=1))
    is_repeated = any(len(row.runs) > 1 for row in rows)
    axes.set_xlabel("Steps per second" + " (median, and range of the repeats)" * is_repeated)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    if has_peer:
        keys = [Patch(color=color, label=program) for program, color in _COLORS.items()]
        figure.legend(handles=keys, loc="outside upper right", ncols=2, frameon=False)
    return figure
