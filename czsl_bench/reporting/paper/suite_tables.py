"""Builds the table that a `[tables.NAME]` section of a suite describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from czsl_bench.errors import UserError, suggestion
from czsl_bench.records.result_set import ResultSet, grouped
from czsl_bench.reporting.breakdown import breakdowns
from czsl_bench.reporting.layout import notes, quoted
from czsl_bench.reporting.layout.blocks import Entry
from czsl_bench.reporting.layout.builder import Layout
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.paper.author_text import AuthorText
from czsl_bench.reporting.paper.bibliography import citation_key
from czsl_bench.reporting.paper.board import PaperBoard
from czsl_bench.reporting.tables import Heading, Line, Style, Table
from czsl_bench.sweeps.suite_file import PaperTable


class _PaperLayout(Layout):
    board: PaperBoard

    def entries(self, rankings: Sequence[Ranking]) -> Sequence[Entry]:
        return self.board.lines(rankings)

    def family(self, result: ResultSet) -> str:
        return self.board.family(result)

    def val_rank_notes(self, places: notes.Places) -> list[str]:
        return val_rank_notes(places)


def val_rank_notes(places: notes.Places) -> list[str]:
    """Returns notes for methods of which the suite ran more experiments than are shown.

    Each note gives the val rank of the best experiment that is shown.
    """
    hiding = grouped(notes.with_hidden_alternatives(places), lambda result: (result.method, result.protocol_key))
    return notes.on_val_rank([min(own, key=lambda result: result.val_rank) for own in hiding.values()], places)


def paper_table(board: PaperBoard, options: PaperTable, author: AuthorText) -> Table:
    """Returns the table, with the author's names and citations."""
    style = Style(
        layout="paper",
        columns=options.columns,
        std=options.std,
        highlight=options.highlight,
        mean_rank=options.mean_rank,
        average=options.average,
        quotes=quoted.matching_quotes(board, options.quote),
        quote_heading=options.quote_heading and author.placeholder(options.quote_heading),
    )
    if options.by:
        return _breakdown(board, options, style)
    (table,) = _PaperLayout(board, style, board.dataset_title).tables()
    citations = _citations(board, table, options.cite, author)
    blocks = [replace(block, lines=[_named(board, line, citations) for line in block.lines]) for block in table.blocks]
    return replace(table, headings=[_heading(board, heading) for heading in table.headings], blocks=blocks)


def _breakdown(board: PaperBoard, options: PaperTable, style: Style) -> Table:
    for key in ("columns", "quote", "cite", "average", "mean_rank"):
        if getattr(options, key):
            raise UserError(f"`by` makes a table of its own. Leave out `{key}`.")
    tables = breakdowns(board, str(options.by), style)
    if len(tables) != 1:
        raise UserError("`by` needs finished seeds in one dataset and protocol. Choose with `datasets` or `where`.")
    return replace(tables[0], title=board.dataset_title(board.rankings[0].dataset))


def _heading(board: PaperBoard, heading: Heading) -> Heading:
    dataset, _, key = heading.key.rpartition("/")
    k = next((ranking.run.k for ranking in board.rankings if ranking.dataset == dataset), board.rankings[0].run.k)
    return replace(heading, name=board.column_name(key, k) or heading.name)


def _spellings(board: PaperBoard, line: Line) -> list[str]:
    """Returns the keys by which `cite` may refer to a line."""
    if not line.results:
        return [line.name, line.method]
    row = board.line_of[line.results[0]].row
    return [row.name]


def _citations(board: PaperBoard, table: Table, cite: Mapping[str, bool | str], author: AuthorText) -> dict[str, str]:
    methods = {name: line.method for line in table.lines for name in _spellings(board, line)}
    citations = {}
    for name, keys in cite.items():
        if name not in methods:
            raise UserError(f"`cite` has '{name}', which is not one of its rows. {suggestion(name, methods)}")
        if keys is True and not (keys := citation_key(board.cards.method_card(methods[name]))):
            raise UserError(f"`cite`: {name} has no card with a citation. Give the key that your own .bib file has.")
        citations[name] = author.placeholder(rf"~\cite{{{keys}}}") if keys else ""
    return citations


def _named(board: PaperBoard, line: Line, citations: Mapping[str, str]) -> Line:
    spellings = _spellings(board, line)
    name = line.name
    if not line.results:
        # A quoted method may also be one of the suite's rows, and must not take that row's name.
        own = [key for key in spellings if key in board.names and key not in board.suite.names]
        name = board.names[own[0]] if own else name
    return replace(line, name=name + next((citations[key] for key in spellings if key in citations), ""))
