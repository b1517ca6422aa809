"""A ranking's plots, drawn from its records alone."""

import math
import statistics
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from czsl_bench.errors import printable
from czsl_bench.plotting import figure_bytes, plain_text, save_figure
from czsl_bench.reporting.cards import Cards
from czsl_bench.reporting.layout import blocks
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.marks import IMPROVING
from czsl_bench.reporting.rows import Row, grouped

_CURVES_IN_A_PLOT = 8  # more go on in another
_LONGEST_LABEL, _LABEL_WIDTH = 36, 20
_CURVE_POINTS = 41
_WIDTH, _HEIGHT = 4.8, 3.6
_LEGEND: dict[str, Any] = {
    "frameon": False,
    "fontsize": 8,
    "handlelength": 3,
    "loc": "upper left",
    "bbox_to_anchor": (1, 1),
}
_COLOURS = [
    *(to_hex(colormaps["tab10"](at)) for at in range(10)),
    *(to_hex(colormaps["tab20b"](at)) for shade in (0, 2, 1) for at in range(shade, 20, 4)),
    *("#000000", "#1b9e77", "#e7298a", "#e6ab02", "#004c6d"),
]
# Their counts share no factor, so a marker and a dash together tell 55 methods apart in grey.
_MARKERS = "osD^vP*X<>h"
_DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)), (0, (9, 2)))


@dataclass(frozen=True)
class Series:
    """A row that has a finished seed, as it is drawn."""

    row: Row
    name: str
    label: str  # short enough for a plot
    number: int  # the same for its method everywhere in a report

    @property
    def colour(self) -> str:
        return _COLOURS[self.number % len(_COLOURS)]

    @property
    def marker(self) -> dict[str, Any]:
        return {"color": self.colour, "marker": _MARKERS[self.number % len(_MARKERS)], "markersize": 4.5}

    @property
    def line(self) -> dict[str, Any]:
        return {**self.marker, "linestyle": _DASHES[self.number % len(_DASHES)], "linewidth": 1.4}


def series_of(board: Leaderboard, cards: Cards) -> dict[Ranking, list[Series]]:
    """In the tables' order. A method's further rows in one ranking get looks of their own."""
    names = {
        entry.first: printable(entry.name(cards.title))
        for ranking in board.rankings
        for entry in blocks.entries([ranking], board.asked)
    }
    keys = {
        row: (nth, method)
        for ranking in board.rankings
        for method, rows in grouped(ranking.rows, lambda row: row.run.method).items()
        for nth, row in enumerate(sorted(rows, key=names.__getitem__))
    }
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values())))}

    def series(row: Row, place: int) -> Series:
        title = printable(cards.title(row.run.method))[: _LONGEST_LABEL - 10]
        label = names[row] if len(names[row]) <= _LONGEST_LABEL else f"{title} (row {place})"
        return Series(row, names[row], label, numbers[keys[row]])

    return {
        ranking: [series(row, place) for place, row in enumerate(ranking.rows, 1) if row.records]
        for ranking in board.rankings
    }


def in_parts(series: Sequence[Series]) -> list[Sequence[Series]]:
    parts = math.ceil(len(series) / _CURVES_IN_A_PLOT)
    return [series[part * len(series) // parts : (part + 1) * len(series) // parts] for part in range(parts)]


def seed_dots(axes: Axes, ranking: Ranking, series: Sequence[Series]) -> None:
    for place, each in enumerate(series):
        seeds = each.row.seeds(ranking.headline)
        axes.plot(seeds.values, [place] * len(seeds.values), linestyle="", alpha=0.7, **each.marker)
        axes.plot([seeds.mean], [place], "|", color="black", markersize=13)
    every = [(value, 0) for row in ranking.rows for value in row.seeds(ranking.headline).values]
    axes.update_datalim(every)  # the same scale in all of a ranking's plots
    axes.autoscale_view()
    axes.set_yticks(range(len(series)), [textwrap.fill(each.label, _LABEL_WIDTH) for each in series])
    axes.set(ylim=(len(series) - 0.5, -0.5), xlabel=ranking.auc_name("test"))
    axes.grid(axis="x", alpha=0.3)


def _mean_curve(axes: Axes, each: Series, x: np.ndarray, seeds: np.ndarray, **style: Any) -> np.ndarray:
    """`seeds` is [seeds, points]. The band is a standard deviation to either side."""
    mean = seeds.mean(0)
    if len(seeds) > 1:
        std = seeds.std(0, ddof=1)
        axes.fill_between(x, mean - std, mean + std, color=each.colour, alpha=0.15, linewidth=0)
    axes.plot(x, mean, label=each.label, **each.line, **style)
    return mean


def seen_unseen(axes: Axes, ranking: Ranking, series: Sequence[Series]) -> None:
    shares = np.linspace(0, 1, _CURVE_POINTS)
    for place, each in enumerate(series):
        # Seeds end at different unseen accuracies, so they are averaged at equal shares of the way there.
        curves = [np.array(record.details.curve).T for record in each.row.records.values()]
        ways = [unseen[0] + shares * (unseen[-1] - unseen[0]) for unseen, _ in curves]
        seen = np.array([np.interp(way, *curve) for way, curve in zip(ways, curves, strict=True)])
        _mean_curve(axes, each, np.mean(ways, 0), seen, markevery=(place, _CURVES_IN_A_PLOT))
    ends = np.max([np.max(record.details.curve, 0) for row in ranking.rows for record in row.records.values()], 0)
    right, top = 1.04 * np.maximum(ends, 1)  # alike in all of a ranking's plots
    top_k = "" if ranking.run.k == 1 else f", top {ranking.run.k}"
    axes.set(xlim=(0, right), ylim=(0, top), xlabel=f"Unseen accuracy on test{top_k}", ylabel="Seen accuracy")
    labels = [textwrap.fill(each.label, _LABEL_WIDTH) for each in series]
    axes.legend(axes.lines, labels, **_LEGEND)


def val_curves(row: Row) -> list[dict[int, float]]:
    curves = [{e.epoch: e.val_auc for e in r.val_curve if e.val_auc is not None} for r in row.records.values()]
    return [curve for curve in curves if curve]


def learning(axes: Axes, ranking: Ranking, series: Sequence[Series]) -> None:
    lines, labels = [], []
    for each in series:
        curves = val_curves(each.row)
        epochs = np.array(sorted({epoch for curve in curves for epoch in curve}))
        seeds = np.array([np.interp(epochs, list(curve), list(curve.values())) for curve in curves])
        mean = _mean_curve(axes, each, epochs, seeds, markevery=slice(None, None, -math.ceil(len(epochs) / 6)))
        lines.append(axes.lines[-1])
        chosen = statistics.median_low(record.epoch or epochs[-1] for record in each.row.records.values())
        axes.plot(chosen, np.interp(chosen, epochs, mean), "o", markersize=10, mfc="none", mec="black", zorder=3)
        mark = f" {IMPROVING}" if each.row.still_improving else ""
        labels.append(f"{textwrap.fill(each.label, _LABEL_WIDTH)}\nepoch {chosen}{mark}")
    every = [value for row in ranking.rows for curve in val_curves(row) for value in curve.values()]
    axes.set(xlim=0, ylim=(0, 1.06 * max(*every, 1)), xlabel="Epoch", ylabel=ranking.auc_name("val"))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.legend(lines, labels, **_LEGEND)


Plot = Callable[[Axes, Ranking, Sequence[Series]], None]


def svg(draw: Plot, ranking: Ranking, series: Sequence[Series]) -> bytes:
    with plain_text():
        figure = Figure((_WIDTH, max(_HEIGHT, 0.6 + 0.27 * len(series))), layout="constrained")
        draw(figure.subplots(), ranking, series)
        return figure_bytes(figure, "svg")


def save_overview(board: Leaderboard, path: Path) -> None:
    parts = [(ranking, part) for ranking, series in series_of(board, Cards()).items() for part in in_parts(series)]
    with plain_text():
        figure = Figure((2 * _WIDTH, _HEIGHT * max(len(parts), 1)), layout="constrained")
        for (ranking, part), panel in zip(parts, figure.subfigures(len(parts) or 1, squeeze=False).flat, strict=False):
            panel.suptitle(printable(f"{ranking.dataset}: {ranking.protocol()}"), fontsize=9)
            left, right = panel.subplots(1, 2)
            seed_dots(left, ranking, part)
            seen_unseen(right, ranking, part)
            left.set_title("Each seed, and the mean")
            right.set_title("As the bias grows: mean ± standard deviation")
        save_figure(figure, path)
