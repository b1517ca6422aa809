"""Plots a metric against one setting as curves, or against two settings as heat maps."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from czsl_bench.errors import UserError, list_names, printable
from czsl_bench.plotting import plain_text, save_figure
from czsl_bench.records.conditions import as_typed
from czsl_bench.records.headline import Headline
from czsl_bench.records.result_set import ResultSet, differences, grouped
from czsl_bench.reporting.columns import Column, known_settings, seeds_of
from czsl_bench.reporting.filtering import full_key
from czsl_bench.reporting.labels import named
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.report.panels import Panel, figure_of
from czsl_bench.reporting.report.plots import line_style
from czsl_bench.reporting.tables import Style

_MAX_PANELS = 12
_PANELS_PER_ROW = 3
_MAX_LABELLED_CELLS = 8  # along a side of a heat map
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Sweep:
    """Experiments that differ only in the plotted settings."""

    name: str
    results: list[ResultSet]
    line_style: Mapping[str, Any]


@dataclass(frozen=True)
class _Metric:
    column: Column
    name: str


def save_sensitivity(board: Leaderboard, names: Sequence[str], style: Style, path: Path) -> None:
    """Draws the panels of `sensitivity_panels` and saves them as one figure."""
    panels = sensitivity_panels(board, names, style)
    with plain_text():
        save_figure(figure_of(panels, _PANELS_PER_ROW), path)


def sensitivity_panels(board: Leaderboard, names: Sequence[str], style: Style) -> list[Panel]:
    """Returns the panels of a sensitivity plot.

    `names` are the settings along x and y. The metric is the first of `style.columns`, or the val AUC by default.
    """
    settings = known_settings(board.results, names)
    keys = [full_key(name, settings) for name in names]
    texts = {key: text for key in keys for name, text in style.labels.items() if f".{key}".endswith(f".{name}")}
    axis_names = {key: printable(texts.get(key, key)) for key in keys}

    plots, lacking = [], []
    for (dataset, headline), rankings in grouped(board.rankings, lambda each: (each.dataset, each.headline())).items():
        column = _plotted_column(style, headline, settings)
        results = []
        for result in (result for ranking in rankings for result in ranking.results):
            if seeds_of(result, column.key).values and all(key in result.settings for key in keys):
                results.append(result)
            else:
                lacking.append(board.labels[result].text())
        if results:
            metric = _Metric(column, _metric_name(column, headline, style.labels))
            plots.append(
                (board.dataset_title(dataset), metric, _sweeps(results, keys, rankings[0].differing_keys, board))
            )
    drawn = [result for _, _, sweeps in plots for sweep in sweeps for result in sweep.results]
    if not all(len({_level(result, key) for result in drawn}) > 1 for key in keys):
        raise UserError(f"No experiments differ in {' and in '.join(keys)}. Create some with `run --grid`.")
    if lacking:
        log.warning(
            f"The plot leaves out {list_names(dict.fromkeys(lacking))}, for lack of {' or '.join(keys)} or a result."
        )
    if all(len(sweep.results) == 1 for _, _, sweeps in plots for sweep in sweeps):
        log.warning(f"No two experiments differ in {' and '.join(keys)} alone, so each stands by itself.")

    panels = _curve_panels(plots, axis_names) if len(keys) == 1 else _heat_map_panels(plots, axis_names)
    if len(panels) > _MAX_PANELS:
        raise UserError(
            f"The plot needs {len(panels)} panels, and only {_MAX_PANELS} fit. "
            "Select fewer experiments with --method or --where."
        )
    return panels


Plots = Sequence[tuple[str, _Metric, list[_Sweep]]]  # each with its dataset


def _curve_panels(plots: Plots, axis_names: Mapping[str, str]) -> list[Panel]:
    return [
        Panel(partial(_curves, sweeps, axis_names, metric), [sweep.name for sweep in sweeps], dataset)
        for dataset, metric, sweeps in plots
    ]


def _heat_map_panels(plots: Plots, axis_names: Mapping[str, str]) -> list[Panel]:
    maps = [(f"{sweep.name} on {dataset}", metric, sweep) for dataset, metric, sweeps in plots for sweep in sweeps]
    single = [title for title, _, sweep in maps if len(sweep.results) == 1]
    if len(maps) > _MAX_PANELS and 0 < len(single) < len(maps):
        log.warning(f"The plot has no room for the heat maps of one cell: {list_names(single)}.")
        maps = [each for each in maps if each[0] not in single]
    return [Panel(partial(_heat_map, sweep, axis_names, metric), title=title) for title, metric, sweep in maps]


def _plotted_column(style: Style, headline: Headline, settings: set[str]) -> Column:
    columns = (Column.named(name, headline.k, settings) for name in (*style.columns, f"val_{headline.key()}"))
    return next(column for column in columns if column.kind != "setting")


def _level(result: ResultSet, key: str) -> str:
    return as_typed(result.conditions.get(key, result.settings[key]))


def _sweeps(
    results: Sequence[ResultSet], keys: Sequence[str], differing_keys: Sequence[str], board: Leaderboard
) -> list[_Sweep]:
    """Groups experiments into sweeps.

    A sweep's name has every other condition in which it differs from the other sweeps on its dataset. `differing_keys`
    lists the protocol settings in which the dataset's rankings differ.
    """
    families = list(dict.fromkeys(map(board.family, board.results)))
    sweeps = []
    protocols = [f"protocol.{key}" if f"protocol.{key}" in results[0].conditions else key for key in differing_keys]
    for family, own in grouped(results, board.family).items():
        others = [key for key in dict.fromkeys([*protocols, *differences(own)]) if key not in keys]
        points = {(*result.described(others), *(_level(result, key) for key in keys)) for result in own}
        if len(points) < len(own):
            others.append("id")
        by_name = grouped(own, partial(named, method=family, keys=others))
        for place, (name, alike) in enumerate(sorted(by_name.items())):
            sweeps.append(_Sweep(name, alike, line_style(families.index(family), place)))
    return sweeps


def _levels(results: Sequence[ResultSet], key: str) -> tuple[list[str], list[float] | None]:
    """Returns a setting's values as sorted texts, and also as numbers if all of them are numbers."""
    values = {_level(result, key): result.settings[key] for result in results}
    numbers = {text: value for text, value in values.items() if type(value) in (int, float)}
    texts = sorted(values, key=lambda text: (text not in numbers, numbers.get(text, 0), text))
    return texts, [numbers[text] for text in texts] if len(numbers) == len(values) else None


def _metric_name(column: Column, headline: Headline, labels: Mapping[str, str]) -> str:
    spellings = column.key, column.key.removeprefix("test_")
    given = (text for name, text in labels.items() if name in spellings or f"{name}@{headline.k}" in spellings)
    return printable(next(given, f"{column.split.title()} {column.heading(with_k=True)}".strip()))


def _curves(sweeps: Sequence[_Sweep], axis_names: Mapping[str, str], metric: _Metric, axes: Axes) -> list[Any]:
    ((key, axis_name),) = axis_names.items()
    texts, numbers = _levels([result for sweep in sweeps for result in sweep.results], key)
    if numbers and numbers[0] > 0 and numbers[-1] >= 8 * numbers[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    places = dict(zip(texts, numbers or range(len(texts)), strict=True))
    curves = []
    for sweep in sweeps:
        seeds = {places[_level(result, key)]: seeds_of(result, metric.column.key) for result in sweep.results}
        x = sorted(seeds)
        means = [seeds[at].mean for at in x]
        spreads = [seeds[at].std or 0 for at in x]
        curves.append(axes.errorbar(x, means, spreads, label=printable(sweep.name), capsize=3, **sweep.line_style))
    axes.set_xticks(list(places.values()), map(printable, texts), rotation=45 if len("".join(texts)) > 32 else 0)
    axes.set(xlabel=axis_name, ylabel=f"{metric.name}, mean ± std")
    return curves


def _heat_map(sweep: _Sweep, axis_names: Mapping[str, str], metric: _Metric, axes: Axes) -> list[Any]:
    x_key, y_key = axis_names
    column = metric.column
    x_values, y_values = (_levels(sweep.results, key)[0] for key in axis_names)
    means = np.full((len(y_values), len(x_values)), np.nan)
    seeds = {}
    for result in sweep.results:
        cell = y_values.index(_level(result, y_key)), x_values.index(_level(result, x_key))
        seeds[cell] = seeds_of(result, column.key)
        means[cell] = seeds[cell].mean
    image = axes.imshow(means, origin="lower", aspect="auto", cmap="viridis")
    light = np.nanmin(means) + 0.6 * (np.nanmax(means) - np.nanmin(means))
    if max(means.shape) <= _MAX_LABELLED_CELLS:
        for (y, x), each in seeds.items():
            spread = "" if each.std is None or column.kind == "cost" else f"\n± {each.std:.1f}"
            colour = "black" if each.mean > light else "white"
            axes.text(x, y, column.text(each.mean) + spread, ha="center", va="center", fontsize=8, color=colour)
    axes.set_xticks(range(len(x_values)), map(printable, x_values))
    axes.set_yticks(range(len(y_values)), map(printable, y_values))
    axes.set(xlabel=axis_names[x_key], ylabel=axis_names[y_key])
    axes.figure.colorbar(image, ax=axes, label=metric.name)
    return []
