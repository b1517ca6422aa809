"""Draws the plots of a ranking from its records."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from czsl_bench.errors import UserError, printable
from czsl_bench.plotting import figure_bytes, plain_text, save_figure
from czsl_bench.records.result_set import ResultSet, grouped
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.layout import blocks
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.marks import IMPROVING
from czsl_bench.reporting.report.panels import LINE, Panel, figure_of, lines_in, wrapped

# Experiments beyond these limits continue in another plot.
_CURVES_PER_PLOT = 8
_ROWS_PER_PLOT = 21
_CURVE_POINTS = 41
_TICK_LABEL_LENGTH = 32
_COLOURS = [
    *(to_hex(colormaps["tab10"](at)) for at in range(10)),
    *(to_hex(colormaps["tab20b"](at)) for shade in (0, 2, 1) for at in range(shade, 20, 4)),
    *("#000000", "#1b9e77", "#e7298a", "#e6ab02", "#004c6d"),
]
# 11 markers and 5 dashes share no factor, so they give 55 combinations that also differ in greyscale.
_MARKERS = "osD^vP*X<>h"
_DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)), (0, (9, 2)))


def colour_of(method_number: int) -> str:
    return _COLOURS[method_number % len(_COLOURS)]


def line_style(method_number: int, place: int) -> dict[str, Any]:
    """Returns the style of a curve. Each method has one colour, and its experiments differ in marker and dash."""
    return {
        "color": colour_of(method_number),
        "marker": _MARKERS[(method_number + place) % len(_MARKERS)],
        "markersize": 4.5,
        "linestyle": _DASHES[(method_number + place) % len(_DASHES)],
        "linewidth": 1.4,
    }


def method_numbers(board: Leaderboard) -> dict[str, int]:
    """Numbers the methods, so that each has the same colour in all plots of a report."""
    return {method: number for number, method in enumerate(sorted({result.method for result in board.results}))}


@dataclass(frozen=True)
class Series:
    """An experiment with a finished seed, with the name and style that plots give it."""

    result: ResultSet
    method: str  # the method's title
    name: str
    method_number: int
    place: int  # the val rank among its method's experiments, starting at 0

    @property
    def colour(self) -> str:
        return colour_of(self.method_number)

    @property
    def line(self) -> dict[str, Any]:
        """The curve's style. A method's best experiment on val has filled markers, and its others have hollow ones."""
        hollow = {"markerfacecolor": "white", "linewidth": 1.0} if self.place else {}
        return line_style(self.method_number, self.place) | hollow


def series_of(board: Leaderboard, cards: Cards) -> dict[Ranking, list[Series]]:
    """Returns the series of each ranking, in the order of the tables."""
    numbers = method_numbers(board)
    found = {}
    for ranking in board.rankings:
        names = {entry.first: printable(entry.name(cards.title)) for entry in blocks.entries([ranking], board)}
        finished = [result for result in ranking.results if result.records]
        by_val = grouped(sorted(finished, key=lambda result: result.val_order), lambda result: result.method)
        places = {result: place for own in by_val.values() for place, result in enumerate(own)}
        found[ranking] = [
            Series(result, printable(cards.title(result.method)), names[result], numbers[result.method], places[result])
            for result in finished
        ]
    return found


def _split_into_plots(series: Sequence[Series], most: int) -> list[list[Series]]:
    """Splits the series into groups of about equal size. A method's experiments stay together if they fit."""
    even = math.ceil(len(series) / math.ceil(len(series) / most)) if series else most
    parts: list[list[Series]] = []
    for own in grouped(series, lambda each: each.result.method).values():
        for start in range(0, len(own), most):
            piece = own[start : start + most]
            if parts and len(parts[-1]) < even and len(parts[-1]) + len(piece) <= most:
                parts[-1] += piece
            else:
                parts.append(piece)
    return parts


def seed_dots(ranking: Ranking, series: Sequence[Series], split: str) -> list[Panel]:
    """Plots each seed's headline metric on val or on test. All panels share one scale."""
    every_value = [(value, 0) for each in series for value in each.result.auc(split).values]

    def panel(part: Sequence[Series]) -> Panel:
        labels = [wrapped(each.name, _TICK_LABEL_LENGTH) for each in part]

        def draw(axes: Axes) -> list[Line2D]:
            for place, each in enumerate(part):
                seeds = each.result.auc(split)
                style: dict[str, Any] = each.line | {"linestyle": "", "alpha": 0.8}
                axes.plot(seeds.values, [place] * len(seeds.values), **style)
                if len(seeds.values) > 1:
                    axes.plot([seeds.mean], [place], "|", color="black", markersize=13)
            axes.update_datalim(every_value)
            axes.autoscale_view()
            axes.set_yticks(range(len(part)), labels, fontsize=8)
            axes.set(ylim=(len(part) - 0.5, -0.5), xlabel=ranking.headline().title(split))
            axes.grid(alpha=0.3)
            return []

        row_height = LINE * (max(map(lines_in, labels)) + 0.4)
        return Panel(draw, plot_height=max(1.3, 0.7 + row_height * len(part)))

    return [panel(part) for part in _split_into_plots(series, _ROWS_PER_PLOT)]


def _mean_curve(axes: Axes, each: Series, x: np.ndarray, seeds: np.ndarray, **style: Any) -> Line2D:
    """Draws the mean of `seeds`, [seeds, points], with a band of one standard deviation on each side."""
    mean = seeds.mean(0)
    if len(seeds) > 1:
        std = seeds.std(0, ddof=1)
        axes.fill_between(x, mean - std, mean + std, color=each.colour, alpha=0.15, linewidth=0)
    return axes.plot(x, mean, **each.line, **style)[0]


def seen_unseen(ranking: Ranking, series: Sequence[Series]) -> list[Panel]:
    """Plots seen against unseen accuracy on test. All panels share one scale."""
    shares = np.linspace(0, 1, _CURVE_POINTS)
    ends = [np.max(record.details.curve, 0) for each in series for record in each.result.records.values()]
    right, top = 1.04 * np.max([*ends, (1, 1)], 0)
    headline = ranking.headline()

    def panel(part: Sequence[Series]) -> Panel:
        def draw(axes: Axes) -> list[Line2D]:
            lines = []
            for place, each in enumerate(part):
                # Seeds end at different unseen accuracies, so we average them at equal fractions of their ranges.
                curves = [np.array(record.details.curve).T for record in each.result.records.values()]
                unseen_grids = [unseen[0] + shares * (unseen[-1] - unseen[0]) for unseen, _ in curves]
                seen = np.array([np.interp(grid, *curve) for grid, curve in zip(unseen_grids, curves, strict=True)])
                lines.append(
                    _mean_curve(axes, each, np.mean(unseen_grids, 0), seen, markevery=(place, _CURVES_PER_PLOT))
                )
            axes.set(xlim=(0, right), xlabel=headline.title("test", "unseen accuracy"))
            axes.set(ylim=(0, top), ylabel=headline.title("test", "seen accuracy"))
            return lines

        return Panel(draw, [each.name for each in part])

    return [panel(part) for part in _split_into_plots(series, _CURVES_PER_PLOT)]


def val_curves(result: ResultSet) -> list[dict[int, float]]:
    """Returns the val AUC by epoch, for each seed that has such a curve."""
    curves = [
        {entry.epoch: entry.val_auc for entry in record.val_curve if entry.val_auc is not None}
        for record in result.records.values()
    ]
    return [curve for curve in curves if curve]


def _chosen_epoch(result: ResultSet) -> int:
    return statistics.median_low(record.epoch or 0 for record in result.records.values())


def learning(ranking: Ranking, series: Sequence[Series]) -> list[Panel]:
    """Plots the val AUC by epoch, with a panel for each method. All panels share one vertical scale."""
    trained = [each for each in series if val_curves(each.result)]
    values = [value for each in trained for curve in val_curves(each.result) for value in curve.values()]
    top = 1.08 * max([*values, 1])

    def panel(part: Sequence[Series]) -> Panel:
        def draw(axes: Axes) -> list[Line2D]:
            lines = []
            for each in part:
                curves = val_curves(each.result)
                epochs = np.array(sorted({epoch for curve in curves for epoch in curve}))
                seeds = np.array([np.interp(epochs, list(curve), list(curve.values())) for curve in curves])
                every = slice(None, None, -math.ceil(len(epochs) / 6))
                lines.append(_mean_curve(axes, each, epochs, seeds, markevery=every))
                chosen = _chosen_epoch(each.result)
                ring = {"markersize": 10, "mfc": "none", "mec": "black", "zorder": 3}
                axes.plot(chosen, np.interp(chosen, epochs, seeds.mean(0)), "o", **ring)  # type: ignore[arg-type]
            axes.set(xlim=0, ylim=(0, top), xlabel="Epoch", ylabel=ranking.headline().title("val"))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            return lines

        labels = []
        for each in part:
            mark = f" {IMPROVING}" if each.result.still_improving and IMPROVING not in each.name else ""
            labels.append(f"{each.name}, epoch {_chosen_epoch(each.result)}{mark}")
        return Panel(draw, labels, part[0].method, plot_height=2.2)

    methods = grouped(trained, lambda each: each.result.method).values()
    return [panel(part) for own in methods for part in _split_into_plots(own, _CURVES_PER_PLOT)]


def svg(panel: Panel) -> bytes:
    """Returns one panel as an SVG file."""
    with plain_text():
        return figure_bytes(figure_of([panel]), "svg")


def save_overview(board: Leaderboard, path: Path) -> None:
    """Saves one figure with the seeds' results and the seen-unseen curves of every ranking."""
    panels = []
    for ranking, series in series_of(board, board.cards).items():
        own = seed_dots(ranking, series, "val") if ranking.has_alternatives else []
        own += seed_dots(ranking, series, "test") + seen_unseen(ranking, series)
        panels += [
            replace(panel, title=f"{board.dataset_title(ranking.dataset)}: {ranking.description()}") for panel in own
        ]
    if not panels:
        raise UserError("No seed has finished, so there is nothing to plot.")
    with plain_text():
        save_figure(figure_of(panels, columns=2 if len(panels) < 5 else 3), path)
