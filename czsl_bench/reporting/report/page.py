"""The HTML report: one file that loads nothing."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from czsl_bench.errors import printable
from czsl_bench.evaluation.metrics import VAL_BIAS_NAMES
from czsl_bench.reporting.layout.builder import Layout
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.report import confusion, plots
from czsl_bench.reporting.report.verdict import verdict
from czsl_bench.reporting.tables import Style, Table

_LETTERS_ACROSS_A4 = 96  # beside the names
_LETTERS_IN_A_PRINTED_SETTING = 16


@dataclass(frozen=True)
class Picture:
    methods: str
    svg: str  # in base64


@dataclass(frozen=True)
class Section:
    ranking: Ranking
    heading: str
    verdict: tuple[str, str]
    tables: list[Table]  # the second has what deploying would give and cost
    series: list[plots.Series]

    def pictures(self, draw: plots.Plot, parts: Sequence[Sequence[plots.Series]]) -> list[Picture]:
        drawn = [(part, plots.svg(draw, self.ranking, part)) for part in parts]
        return [Picture(", ".join(each.name for each in part), base64.b64encode(svg).decode()) for part, svg in drawn]

    @property
    def trained(self) -> list[plots.Series]:
        return [each for each in self.series if plots.val_curves(each.row)]


def _printed_bands(table: Table) -> list[list[int]]:
    """On paper a cell's ± goes under its mean, and headings wrap."""
    longest = [
        max(map(len, [*f"{heading.group} {heading.name}".split(), *(line.cells[at].text for line in table.lines)]))
        for at, heading in enumerate(table.headings)
    ]
    widths = [1.5 + min(letters, _LETTERS_IN_A_PRINTED_SETTING) for letters in longest]
    return list(table.bands(widths, _LETTERS_ACROSS_A4))


def _deployed(board: Leaderboard, style: Style) -> list[list[Table]]:
    """For each ranking, unless the user chose the columns."""
    if style.columns:
        return [[] for _ in board.rankings]
    costs = ["params", "time", "memory", *["gpu_memory"] * any(row.seeds("gpu_memory").values for row in board.rows)]
    style = replace(
        style,
        layout="ranking",
        columns=[*VAL_BIAS_NAMES, *costs],
        published=False,
        mean_rank=False,
        quotes=(),
        labels={},
    )
    return [[table] for table in Layout(board, style).tables()]


def _heading(ranking: Ranking, board: Leaderboard, title: str) -> str:
    def setting(each: Ranking) -> str:
        return "{backbone}, {world}".format(**each.phrases())

    alike = [
        other for other in board.rankings if (other.dataset, setting(other)) == (ranking.dataset, setting(ranking))
    ]
    apart = [each for each in ranking.differences if any(each not in other.differences for other in alike)]
    return printable(", ".join([f"{title}: {setting(ranking)}", *apart]))


def html(board: Leaderboard, style: Style) -> str:
    layout = Layout(board, replace(style, layout="ranking", report=True, average=False))
    series, sections = plots.series_of(board, layout.cards), []
    for ranking, table, more in zip(board.rankings, layout.tables(), _deployed(board, layout.style), strict=True):
        heading = _heading(ranking, board, table.title)
        tables = [table, *(replace(each, notes=[n for n in each.notes if n not in table.notes]) for each in more)]
        names = {each.row: each.name for each in series[ranking]}
        sections.append(Section(ranking, heading, verdict(ranking, names), tables, series[ranking]))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        plots=plots, pooled=confusion.pooled, worst_pairs=confusion.worst_pairs, printed_bands=_printed_bands
    )
    paper = Layout(board, replace(style, report=True)).tables() if style.layout == "paper" else []
    page = environment.get_template("page.html.jinja")
    return page.render(sections=sections, paper=paper, unread=len(board.problems)) + "\n"
