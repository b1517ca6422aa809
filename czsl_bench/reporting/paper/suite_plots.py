"""Draws the plot that a `[plots.NAME]` section of a suite describes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.text import Text

from czsl_bench.config.settings import Paths
from czsl_bench.errors import UserError
from czsl_bench.plotting import figure_bytes, plain_text
from czsl_bench.records.result_set import ResultSet, grouped
from czsl_bench.reporting import marks
from czsl_bench.reporting.layout import notes
from czsl_bench.reporting.paper.author_text import AuthorText
from czsl_bench.reporting.paper.board import PaperBoard
from czsl_bench.reporting.paper.suite_tables import val_rank_notes
from czsl_bench.reporting.report import plots
from czsl_bench.reporting.report.panels import LINE, Panel, lines_in, wrapped
from czsl_bench.reporting.report.sensitivity import sensitivity_panels
from czsl_bench.reporting.tables import Style
from czsl_bench.sweeps.suite_file import PaperPlot

if TYPE_CHECKING:
    from czsl_bench.records.kept_source import Accepts

# The widths in inches of CVPR's and ICCV's two-column formats, so that text is printed at its original size.
_WIDTHS = {"column": 3.3, "page": 6.9}
_PLOT_HEIGHT = 2.0
_LETTER_WIDTH = 0.062
_HANDLE_WIDTH = 0.5
_PANELS_ACROSS_A_PAGE = 3


class PlotBoard(PaperBoard):
    """The experiments of one plot. Their names include the signs of their marks."""

    def name(self, result: ResultSet) -> str:
        return f"{super().name(result)} {marks.signs([result])}".rstrip()

    def family(self, result: ResultSet) -> str:
        text = super().family(result)
        return f"{text} {marks.signs([other for other, line in self.line_of.items() if line.text == text])}".rstrip()

    def notes(self) -> list[str]:
        """Returns the notes that are printed with the plot."""
        places = {
            result: notes.Place(line.text, line.name(), "", self.dataset_title(result.run.dataset))
            for result, line in self.line_of.items()
        }
        return val_rank_notes(places) + notes.on_marks(places)


def paper_plot(board: PlotBoard, options: PaperPlot, author: AuthorText, paths: Paths, accepts: "Accepts") -> bytes:
    """Returns the plot as a PDF file."""
    has_one_kind = bool(options.x) != bool(options.show)
    has_invalid_y = options.y and (not options.x or options.y == options.x)
    if not has_one_kind or has_invalid_y:
        raise UserError("Give either `show` or `x`. With `x`, you may also give a different setting as `y`.")
    if options.columns and not options.x:
        raise UserError("`columns` chooses the metric to plot against `x`. Leave it out, as this plot has `show`.")
    with plain_text():
        if options.x:
            figure = _figure(_sensitivity(board, options), options, author)
        elif options.show in ("curves", "learning"):
            figure = _figure(_curves(board, options.show), options, author)
        else:
            figure = _picture(board, options, paths, accepts)
        for text in figure.findobj(Text):
            if (drawn := author.as_mathtext(text.get_text())) != text.get_text():
                text.set(text=drawn, parse_math=True)
        return figure_bytes(figure, "pdf", dpi=300)


def _sensitivity(board: PlotBoard, options: PaperPlot) -> list[Panel]:
    style = Style(columns=options.columns, labels=board.names)
    return sensitivity_panels(board, list(filter(None, [options.x, options.y])), style)


def _curves(board: PlotBoard, show: str) -> list[Panel]:
    panels = []
    for ranking in board.rankings:
        finished = [result for result in ranking.results if result.records]
        series = [
            plots.Series(result, board.cards.title(result.method), board.name(result), board.user_order[result], place)
            for own in grouped(finished, board.user_order.get).values()
            for place, result in enumerate(own)
        ]
        title = board.dataset_title(ranking.dataset)
        if sum(other.dataset == ranking.dataset for other in board.rankings) > 1:
            title += f": {ranking.description()}"
        own_panels = plots.seen_unseen(ranking, series) if show == "curves" else plots.learning(ranking, series)
        panels += [replace(panel, title=title) for panel in own_panels]
    if not panels:
        raise UserError("None of its rows has a finished seed with such a curve.")
    return panels


def _picture(board: PlotBoard, options: PaperPlot, paths: Paths, accepts: "Accepts") -> Figure:
    """Draws a plot that shows predictions. Only these plots need torch, the saved models and the dataset."""
    from czsl_bench.experiments.workspace import Workspace
    from czsl_bench.inference.inspection import inspected
    from czsl_bench.inference.restore import RestoreOptions
    from czsl_bench.records.run_argument import Selection

    if len({(ranking.dataset, ranking.world) for ranking in board.rankings}) > 1:
        raise UserError(f"show = '{options.show}' draws one dataset and world. Choose with `datasets` or `where`.")
    results = sorted(board.results, key=board.user_order.__getitem__)
    seeds = [(board.name(result), *Selection(result, None).finished()[0]) for result in results]
    restore_options = RestoreOptions(accepts=accepts)
    return inspected(seeds, str(options.show), options.count, options.draw, restore_options, Workspace(paths))


def _figure(panels: Sequence[Panel], options: PaperPlot, author: AuthorText) -> Figure:
    columns = 1 if options.width == "column" else min(len(panels), _PANELS_ACROSS_A_PAGE)
    width = _WIDTHS[options.width] / columns
    letters = int((width - _HANDLE_WIDTH) / _LETTER_WIDTH)
    legends = [[wrapped(label, letters) for label in panel.legend] for panel in panels]
    longest = max((len(author.as_mathtext(label)) for legend in legends for label in legend), default=0)
    legend_columns = max(1, int(width / (_HANDLE_WIDTH + longest * _LETTER_WIDTH)))
    legend_lines = max(math.ceil(sum(map(lines_in, legend)) / legend_columns) for legend in legends)
    rows = math.ceil(len(panels) / columns)
    figure = Figure((_WIDTHS[options.width], rows * (_PLOT_HEIGHT + LINE * (legend_lines + 1))), layout="constrained")
    for panel, legend, cell in zip(panels, legends, figure.subfigures(rows, columns, squeeze=False).flat, strict=False):
        axes = cell.subplots()
        artists = panel.draw(axes)
        axes.set_title(wrapped(panel.title, letters), fontsize=9)
        axes.tick_params(labelsize=8)
        for label in (axes.xaxis.label, axes.yaxis.label):
            label.set_fontsize(8)
        if legend:
            style = {"frameon": False, "fontsize": 8, "columnspacing": 1, "labelspacing": 0.3}
            cell.legend(artists, legend, loc="outside lower center", ncols=legend_columns, **style)
    return figure
