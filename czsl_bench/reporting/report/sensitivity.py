"""A figure against one setting, as curves, or against two, as heat maps."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from czsl_bench.errors import UserError, printable
from czsl_bench.plotting import plain_text, save_figure
from czsl_bench.reporting.columns import Column, known_settings
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.rows import Row, as_typed, differing, grouped
from czsl_bench.reporting.tables import Style
from czsl_bench.reporting.where import full_key

_MOST_PANELS, _PANELS_IN_A_LINE = 12, 3
_MARKERS, _DASHES = "osD^vP*X", ("-", "--", ":", "-.")


def save_sensitivity(board: Leaderboard, names: Sequence[str], style: Style, path: Path) -> None:
    """`names` are the settings along x and y. The figure is the first of `style.columns`, or else val's AUC."""
    settings = known_settings(board.rows, names)
    keys, panels = [full_key(name, settings) for name in names], []
    labels = {key: text for key in keys for name, text in style.labels.items() if f".{key}".endswith(f".{name}")}
    for dataset, rankings in grouped(board.rankings, lambda ranking: ranking.dataset).items():
        columns = [
            Column.named(name, rankings[0].run.k, settings)
            for name in (*style.columns, f"val_{rankings[0].run.auc_key}")
        ]
        column = next(column for column in columns if column.kind != "setting")
        rows = [row for ranking in rankings for row in ranking.rows if row.seeds(column.key).values]
        series = _series([row for row in rows if all(key in row.settings for key in keys)], keys)
        if len(keys) == 1:
            panels += [(dataset, series, column)] if series else []
        else:
            panels += [(f"{name} on {dataset}", {name: own}, column) for name, own in series.items()]
    if not panels:
        raise UserError(f"No method has rows that differ in {' and in '.join(keys)}. Make some with `run --grid`.")
    if len(panels) > _MOST_PANELS:
        raise UserError(f"That takes {len(panels)} panels, and {_MOST_PANELS} fit. Choose with --method or --where.")
    with plain_text():
        width, lines = min(len(panels), _PANELS_IN_A_LINE), math.ceil(len(panels) / _PANELS_IN_A_LINE)
        figure = Figure((4.0 * width, 3.0 * lines), layout="constrained")
        for number, (title, series, column) in enumerate(panels, 1):
            axes = figure.add_subplot(lines, width, number, title=printable(title))
            (_curves if len(keys) == 1 else _heat_map)(axes, series, keys, column)
            for axis, key in zip((axes.xaxis, axes.yaxis), keys, strict=False):
                axis.set_label_text(printable(labels.get(key, key)))
        save_figure(figure, path)


def _series(rows: Sequence[Row], keys: Sequence[str]) -> dict[str, list[Row]]:
    """A method's rows that are alike in all else. A setting that only follows the plotted ones does not part them."""
    found = {}
    for method, own in grouped(rows, lambda row: row.run.method).items():
        cells = grouped(own, lambda row: tuple(as_typed(row.settings[key]) for key in keys)).values()
        others = dict.fromkeys(key for cell in cells for key in differing([_described(row) for row in cell]))
        for told, alike in grouped(own, lambda row, others=others: _told(row, others)).items():  # type: ignore[misc]
            if all(len({as_typed(row.settings[key]) for row in alike}) > 1 for key in keys):
                found[f"{method} ({told})" if told else method] = alike
    return found


def _described(row: Row) -> dict[str, Any]:
    return row.conditions | row.choices


def _told(row: Row, keys: Any) -> str:
    shown = _described(row) | {key.removeprefix("protocol."): value for key, value in row.settings.items()}
    return ", ".join(f"{key}={as_typed(shown.get(key))}" for key in keys)


def _levels(rows: Sequence[Row], key: str) -> tuple[list[str], list[float] | None]:
    """A setting's values in order, and their numbers if they all have one."""
    values = {as_typed(row.settings[key]): row.settings[key] for row in rows}
    numbers = {text: value for text, value in values.items() if type(value) in (int, float)}
    texts = sorted(values, key=lambda text: (text not in numbers, numbers.get(text, 0), text))
    return texts, [numbers[text] for text in texts] if len(numbers) == len(values) else None


def _meaning(column: Column) -> str:
    return f"{column.part.title()} {column.heading(column.kind == 'figure')}".strip()


def _curves(axes: Axes, series: dict[str, list[Row]], keys: Sequence[str], column: Column) -> None:
    texts, numbers = _levels([row for rows in series.values() for row in rows], keys[0])
    if numbers and numbers[0] > 0 and numbers[-1] >= 8 * numbers[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    places = dict(zip(texts, numbers or range(len(texts)), strict=True))
    for number, (name, rows) in enumerate(series.items()):
        seeds = dict(
            sorted(
                ((places[as_typed(row.settings[keys[0]])], row.seeds(column.key)) for row in rows),
                key=lambda each: each[0],
            )
        )
        look = {"marker": _MARKERS[number % len(_MARKERS)], "linestyle": _DASHES[number % len(_DASHES)], "capsize": 3}
        means, spreads = [each.mean for each in seeds.values()], [each.std or 0 for each in seeds.values()]
        axes.errorbar(list(seeds), means, spreads, label=printable(name), **look)  # type: ignore[arg-type]
    axes.set_xticks(list(places.values()), map(printable, texts), rotation=45 if len("".join(texts)) > 32 else 0)
    axes.set_ylabel(f"{_meaning(column)}, mean ± std")
    axes.legend(axes.containers, map(printable, series), frameon=False, fontsize=8)


def _heat_map(axes: Axes, series: dict[str, list[Row]], keys: Sequence[str], column: Column) -> None:
    (rows,) = series.values()
    across, up = (_levels(rows, key)[0] for key in keys)
    seeds = {
        (up.index(as_typed(row.settings[keys[1]])), across.index(as_typed(row.settings[keys[0]]))): row.seeds(
            column.key
        )
        for row in rows
    }
    means = np.full((len(up), len(across)), np.nan)
    means[*zip(*seeds, strict=True)] = [each.mean for each in seeds.values()]
    image = axes.imshow(means, origin="lower", aspect="auto", cmap="viridis")
    light = np.nanmin(means) + 0.6 * (np.nanmax(means) - np.nanmin(means))
    for (y, x), each in seeds.items() if max(means.shape) <= 8 else ():
        text = column.text(each.mean) + ("" if each.std is None or column.kind == "cost" else f"\n± {each.std:.1f}")
        axes.text(x, y, text, ha="center", va="center", fontsize=8, color="k" if each.mean > light else "w")
    axes.set_xticks(range(len(across)), map(printable, across))
    axes.set_yticks(range(len(up)), map(printable, up))
    axes.figure.colorbar(image, ax=axes, label=_meaning(column))
