"""The picture of which settings mattered, and of how each one's values scored."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from tiltyard.files import explaining, replacing
from tiltyard.tuning.folder import PICTURE, StudyFolder
from tiltyard.tuning.record import State, StudyRecord, Trial
from tiltyard.tuning.report import label, shown
from tiltyard.tuning.space import Dimension, Rounding

_COLUMNS = 3
_MOST_PANELS = 12
_STYLES: dict[str, dict[str, Any]] = {
    "Finished": {"color": "C0"},
    "Pruned early": {"color": "0.6", "marker": "x"},
    "Yours": {"color": "C3", "marker": "s"},
    "Best": {"color": "C1", "marker": "*", "s": 160},
}


def save_picture(
    folder: StudyFolder, record: StudyRecord, importances: Mapping[str, float]
) -> None:
    path = folder.path / PICTURE
    # Names are plain text, even with dollar signs in them.
    plain = matplotlib.rc_context({"text.parse_math": False})
    with explaining("write", path), replacing(path) as stream, plain:
        draw(record, importances).savefig(stream, format="png", dpi=110)


def draw(record: StudyRecord, importances: Mapping[str, float]) -> Figure:
    space = sorted(record.space, key=lambda each: -importances.get(each.name, 0))[:_MOST_PANELS]
    rows = -(-len(space) // _COLUMNS)
    figure = Figure(figsize=(11, 3.2 + 2.2 * rows), layout="constrained")
    halves = figure.add_gridspec(2, height_ratios=(3.2, 2.2 * rows))
    top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    shares, history = top.subplots(1, 2)
    _draw_shares(shares, {each.name: importances[each.name] for each in space if importances})

    kinds: dict[str, list[Trial]] = {kind: [] for kind in _STYLES}
    for trial in record.ended:
        kind = "Pruned early" if trial.state is State.PRUNED else "Finished"
        kind = "Best" if trial is record.best else kind if trial.number else "Yours"
        kinds[kind] += [trial] if trial.score else []
    # With a curriculum, only the order of two scores means something.
    scores = sorted({trial.score for trial in record.ended if trial.score})
    has_lessons = len({score.lessons for score in scores}) > 1
    heights = {score: rank if has_lessons else score.value for rank, score in enumerate(scores, 1)}
    measure = "Rank (higher is better)" if has_lessons else "Score"

    def scatter(axes: Axes, dimension: Dimension | None) -> None:
        for kind, trials in kinds.items():
            places = ((_place(dimension, t), heights[t.score]) for t in trials if t.score)
            if points := [(x, y) for x, y in places if x is not None]:
                x, y = zip(*points, strict=True)
                axes.scatter(x, y, label=kind, **_STYLES[kind])
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)

    scatter(history, None)
    history.set(xlabel="Trial", ylabel=measure)
    history.xaxis.set_major_locator(MaxNLocator(integer=True))
    history.set_title("The search", loc="left", fontweight="bold")
    history.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for index, dimension in enumerate(space):
        axes = bottom.add_subplot(rows, _COLUMNS, index + 1)
        scatter(axes, dimension)
        _mark_values(axes, dimension, record.ended)
        axes.set(xlabel=label(dimension.name), ylabel="" if index % _COLUMNS else measure)
    return figure


def _draw_shares(axes: Axes, shares: Mapping[str, float]) -> None:
    axes.set_title("Which settings mattered", loc="left", fontweight="bold")
    if not shares:
        axes.text(0, 0.5, "These trials do not tell.")
        axes.set_axis_off()
        return
    axes.barh(range(len(shares)), list(shares.values()), tick_label=list(map(label, shares)))
    axes.set(xlim=(0, 1), xlabel="Share of the trials' order that it explains")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)


def _place(dimension: Dimension | None, trial: Trial) -> float | None:
    if dimension is None:
        return trial.number
    value = trial.values[dimension.name]
    if dimension.choices:
        return dimension.place_of(value)
    return value if isinstance(value, int | float) and (value > 0 or not dimension.log) else None


def _mark_values(axes: Axes, dimension: Dimension, trials: Sequence[Trial]) -> None:
    if dimension.choices:
        axes.set_xticks(range(len(dimension.choices)), list(map(shown, dimension.choices)))
    elif dimension.log:
        axes.set_xscale("log")
        places = sorted({place for trial in trials if (place := _place(dimension, trial))})
        is_few = dimension.rounding is not Rounding.DIGITS and len(places) <= 8
        if not is_few:
            low, high = min([*places, dimension.low]), max([*places, dimension.high])
            places = [float(f"{low * (high / low) ** (step / 3):.2g}") for step in range(4)]
        axes.set_xticks(places, list(map(shown, places)))
        axes.xaxis.set_minor_locator(NullLocator())
