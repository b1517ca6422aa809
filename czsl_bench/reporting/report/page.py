"""Builds the HTML report, a single file that needs no other files and no network."""

import base64
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from czsl_bench.errors import printable
from czsl_bench.evaluation.metrics import VAL_BIAS_METRICS
from czsl_bench.reporting.columns import seeds_of
from czsl_bench.reporting.layout.builder import Layout
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.report import confusion, plots
from czsl_bench.reporting.report.panels import Panel
from czsl_bench.reporting.report.winner import verdict
from czsl_bench.reporting.tables import Style, Table

_A4_WIDTH = 96  # the characters that fit on an A4 page beside the rows' names
_MAX_PRINTED_COLUMN_WIDTH = 16


@dataclass(frozen=True)
class Section:
    """The part of the report that shows one ranking."""

    ranking: Ranking
    heading: str
    verdict: tuple[str, str]
    tables: list[Table]  # the ranking, and then the accuracy at the val bias with the costs
    series: list[plots.Series]

    @property
    def untrained(self) -> list[str]:
        """The names of the experiments that have no learning curve."""
        return [each.name for each in self.series if not plots.val_curves(each.result)]


def _data_url(panel: Panel) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plots.svg(panel)).decode()


def _printed_bands(table: Table) -> list[list[int]]:
    """Splits the columns into bands that fit a printed page, where headings wrap and ± goes under the mean."""
    longest = [
        max(map(len, [*f"{heading.group} {heading.name}".split(), *(line.cells[at].text for line in table.lines)]))
        for at, heading in enumerate(table.headings)
    ]
    widths = [1.5 + min(letters, _MAX_PRINTED_COLUMN_WIDTH) for letters in longest]
    return list(table.bands(widths, _A4_WIDTH))


def _val_bias_tables(board: Leaderboard, style: Style) -> list[list[Table]]:
    """Returns each ranking's table of accuracy at the val bias and costs, unless the user chose the columns."""
    if style.columns:
        return [[] for _ in board.rankings]
    costs = ["params", "time", "memory"]
    if any(seeds_of(result, "gpu_memory").values for result in board.results):
        costs.append("gpu_memory")
    style = replace(
        style,
        layout="ranking",
        columns=[*board.ablated(board.rankings), *VAL_BIAS_METRICS, *costs],
        published=False,
        mean_rank=False,
        quotes=(),
        labels={},
    )
    return [[table] for table in Layout(board, style).tables()]


def _heading(ranking: Ranking, board: Leaderboard, title: str) -> str:
    def setting(each: Ranking) -> str:
        return "{backbone}, {world}".format(**each.phrases)

    alike = [
        other for other in board.rankings if (other.dataset, setting(other)) == (ranking.dataset, setting(ranking))
    ]
    apart = [text for key, text in ranking.phrases.items() if any(other.phrases.get(key) != text for other in alike)]
    return printable(", ".join([f"{title}: {setting(ranking)}", *apart]))


def html(board: Leaderboard, style: Style) -> str:
    """Returns the whole report as HTML."""
    layout = Layout(board, replace(style, layout="ranking", purpose="report", average=False))
    series = plots.series_of(board, layout.cards)
    sections = []
    for ranking, table, more in zip(
        board.rankings, layout.tables(), _val_bias_tables(board, layout.style), strict=True
    ):
        heading = _heading(ranking, board, table.title)
        tables = [table, *(replace(each, notes=[n for n in each.notes if n not in table.notes]) for each in more)]
        names = {each.result: each.name for each in series[ranking]}
        sections.append(Section(ranking, heading, verdict(ranking, names), tables, series[ranking]))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        plots=plots,
        as_data=_data_url,
        pooled=confusion.pooled,
        worst_pairs=confusion.worst_pairs,
        printed_bands=_printed_bands,
    )
    paper = Layout(board, replace(style, purpose="report")).tables() if style.layout == "paper" else []
    page = environment.get_template("page.html.jinja")
    tables = [*paper, *(table for section in sections for table in section.tables)]
    glossary = {term: text for table in tables for term, text in table.glossary.items()}
    return page.render(sections=sections, paper=paper, glossary=glossary, unread=len(board.problems)) + "\n"
