"""Gathering the curves of runs, and drawing them."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.evaluation.curves import (
    QUANTITIES,
    Curve,
    Subject,
    changes_in,
    is_lesson,
    read_statistics,
    results_among,
)
from tiltyard.evaluation.runs import labelled_behaviors
from tiltyard.files import writing
from tiltyard.metrics import tags
from tiltyard.metrics.console import one_line
from tiltyard.specs import Array

logger = logging.getLogger(__name__)

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_DASHES = ("-", "--", "-.", ":")  # for when the colours run out
_COLORS = 10
_LEGEND_ROWS = 12  # that fit beside a row of curves
_FEW_POINTS = 25  # so few are marked, to show that the lines between them were not measured


Curves = dict[Subject, dict[str, list[Curve]]]  # then by label, with a curve for each seed


def gather_curves(paths: Sequence[Path], wanted: Sequence[str] = ()) -> Curves:
    """The rewards and ratings, or else the `wanted` tags; and the lesson numbers that changed."""
    labels = labelled_behaviors(paths)
    recorded = {directory: read_statistics(directory) for directory in labels}
    known = sorted({tag for each in recorded.values() for tag in each if not is_lesson(tag)})
    drawn = [tag for text in wanted for tag in _tags_like(text, known)]
    curves: Curves = defaultdict(lambda: defaultdict(list))
    empty = []
    for directory, statistics in recorded.items():
        found = (
            {t: statistics[t] for t in drawn if t in statistics}
            if wanted
            else results_among(statistics)
        )
        if not found:
            empty.append(str(directory))
            continue
        found |= {t: c for t, c in statistics.items() if is_lesson(t) and len(changes_in(c))}
        for tag, curve in found.items():
            curves[Subject(directory.name, tag)][labels[directory]].append(curve)
    if empty:
        lack = f"No {' or '.join(drawn) or 'reward'} is recorded in {', '.join(empty)}."
        if not curves:
            raise CheckpointError(
                f"{lack} Training records one every `summary_freq` steps, if episodes have ended."
            )
        logger.warning("%s", lack)
    return curves


def _tags_like(text: str, known: Sequence[str]) -> list[str]:
    """A whole tag stands for itself, and a part for all that have it."""
    part = text.casefold()
    whole = [tag for tag in known if tag.casefold() == part]
    if found := whole or [tag for tag in known if part in tag.casefold()]:
        return found
    listed = "".join(f"\n  {one_line(tag)}" for tag in known) or " nothing yet."
    raise SettingsError(f"--tag {text} matches no statistic. These runs have recorded:{listed}")


class Band(NamedTuple):
    x: Array
    mean: Array
    low: Array
    high: Array


def band_over(lines: Sequence[tuple[Array, Array]]) -> Band:
    """Only where all have data: elsewhere the mean would be that of the seeds that lasted."""
    x = np.unique(np.concatenate([xs for xs, _ in lines]))
    x = x[(x >= max(xs[0] for xs, _ in lines)) & (x <= min(xs[-1] for xs, _ in lines))]
    values = np.array([np.interp(x, xs, ys) for xs, ys in lines])
    return Band(x, values.mean(axis=0), values.min(axis=0), values.max(axis=0))


def save_figure(curves: Curves, path: Path) -> None:
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        endings = ", ".join(f".{name}" for name in _FORMATS)
        raise SettingsError(f"The picture's name must end in one of {endings}, and is {path}.")
    # Names are plain text, even with dollar signs in them.
    with writing(path) as stream, matplotlib.rc_context({"text.parse_math": False}):
        draw(curves).savefig(stream, format=kind, dpi=130)


def draw(curves: Curves) -> Figure:
    subjects = sorted(subject for subject in curves if not is_lesson(subject.tag))
    columns = math.ceil(max(len(curves[subject]) for subject in subjects) / _LEGEND_ROWS)
    figure = Figure(figsize=(9 + 2 * columns, 3.6 * len(subjects)), layout="constrained")
    labels = list(dict.fromkeys(label for runs in curves.values() for label in runs))
    rows = figure.subplots(len(subjects), 2, sharey="row", squeeze=False)
    for (by_steps, by_time), subject in zip(rows, subjects, strict=True):
        runs = curves[subject]
        unit, seconds = _time_unit([curve for seeds in runs.values() for curve in seeds])
        keys = {}
        for label, seeds in runs.items():
            style = labels.index(label)
            _draw_seeds(by_time, [(c.seconds / seconds, c.values) for c in seeds], style)
            line = _draw_seeds(by_steps, [(c.steps, c.values) for c in seeds], style)
            keys[f"{label} ({len(seeds)} seeds)" if len(seeds) > 1 else label] = line
            for name, steps, moments in _lesson_starts(curves, subject.behavior, label):
                _mark_lesson(by_steps, name, steps, line)
                _mark_lesson(by_time, name, moments / seconds, line)
        by_time.legend(
            keys.values(),
            keys,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            ncols=columns,
        )
        by_steps.set_title(subject.behavior, loc="left", fontweight="bold")
        by_steps.set_ylabel(QUANTITIES.get(subject.tag, subject.tag))
        by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
        for axes, name in ((by_steps, "Steps"), (by_time, f"Training time ({unit})")):
            axes.set_xlabel(name)
            axes.set_xlim(left=0, right=1.03 * axes.dataLim.xmax)
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_seeds(axes: Axes, lines: Sequence[tuple[Array, Array]], style: int) -> Line2D:
    color, dashes = f"C{style % _COLORS}", _DASHES[style // _COLORS % len(_DASHES)]
    band = band_over(lines)
    if len(lines) > 1:
        axes.fill_between(band.x, band.low, band.high, color=color, alpha=0.18, linewidth=0)
        for x, y in lines:
            axes.plot(x, y, color=color, alpha=0.4, linewidth=0.6, marker="." * (len(x) == 1))
    marker = "." if len(lines) == 1 and len(band.x) <= _FEW_POINTS else ""
    return axes.plot(band.x, band.mean, color=color, linestyle=dashes, marker=marker)[0]


def _lesson_starts(curves: Curves, behavior: str, label: str) -> Iterator[tuple[str, Array, Array]]:
    """Each lesson's name, and the steps and seconds at which the seeds first recorded it."""
    for subject, runs in curves.items():
        if subject.behavior == behavior and is_lesson(subject.tag):
            starts = defaultdict(list)
            for curve in runs.get(label, ()):
                for index in changes_in(curve):
                    starts[curve.values[index]].append((curve.steps[index], curve.seconds[index]))
            parameter = subject.tag.removeprefix(tags.lesson_number(""))
            for number, places in starts.items():
                steps, seconds = np.array(places).T
                yield f"{parameter}: lesson {number + 1:.0f}", steps, seconds


def _mark_lesson(axes: Axes, name: str, places: Array, line: Line2D) -> None:
    for x in places:
        axes.axvline(x, color=line.get_color(), linestyle=":", linewidth=0.9, alpha=0.7)
    axes.text(
        places.min(),
        0.98,
        name,
        transform=axes.get_xaxis_transform(),
        color=line.get_color(),
        fontsize="x-small",
        rotation=90,
        horizontalalignment="right",
        verticalalignment="top",
    )


def _time_unit(curves: Sequence[Curve]) -> tuple[str, int]:
    longest = max(curve.seconds[-1] for curve in curves)
    if longest > 3 * 3600:
        return "hours", 3600
    return ("minutes", 60) if longest > 3 * 60 else ("seconds", 1)
