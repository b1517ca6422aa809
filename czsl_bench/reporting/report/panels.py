"""Arranges plots as panels. A legend is placed below its plot, and the panel grows to hold it."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from czsl_bench.errors import printable

WIDTH, HEIGHT = 4.6, 3.1  # of a plot without its title and legend, in inches
LINE = 0.16  # the height of a line of small text
_LINE_LENGTH = 56  # the characters in a line of a title or a legend
_SHORT_LABEL_LENGTH = 24  # the longest label for which a legend has two columns


@dataclass(frozen=True)
class Panel:
    """One plot with its title and legend."""

    draw: Callable[[Axes], Sequence[Any]]  # returns one artist for each label of the legend
    legend: Sequence[str] = ()
    title: str = ""
    plot_height: float = HEIGHT

    @property
    def legend_columns(self) -> int:
        return 2 if all(len(label) <= _SHORT_LABEL_LENGTH for label in self.legend) else 1

    @property
    def height(self) -> float:
        """The panel's height in inches, with its title and legend."""
        legend_lines = sum(lines_in(wrapped(label)) + 0.25 for label in self.legend)
        title_lines = lines_in(wrapped(self.title)) if self.title else 0
        return self.plot_height + LINE * (math.ceil(legend_lines / self.legend_columns) + title_lines)


def wrapped(text: str, letters: int = _LINE_LENGTH) -> str:
    """Returns the text wrapped into lines of at most `letters` characters."""
    return textwrap.fill(printable(text), letters, break_on_hyphens=False)


def lines_in(text: str) -> int:
    return text.count("\n") + 1


def figure_of(panels: Sequence[Panel], columns: int = 1) -> Figure:
    """Draws the panels in a grid. Call it inside `czsl_bench.plotting.plain_text`."""
    columns = min(columns, len(panels))
    heights = [max(panel.height for panel in panels[at : at + columns]) for at in range(0, len(panels), columns)]
    figure = Figure((WIDTH * columns, sum(heights)), layout="constrained")
    cells = figure.subfigures(len(heights), columns, squeeze=False, height_ratios=heights)
    for panel, cell in zip(panels, cells.flat, strict=False):
        artists = panel.draw(cell.subplots())
        if panel.title:
            cell.suptitle(wrapped(panel.title), fontsize=9)
        if panel.legend:
            style = {"frameon": False, "fontsize": 8, "handlelength": 3, "labelspacing": 0.3}
            labels = list(map(wrapped, panel.legend))
            cell.legend(artists, labels, loc="outside lower center", ncols=panel.legend_columns, **style)
    return figure
