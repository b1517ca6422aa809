"""Builds the blocks of results quoted from papers. These results are never bold and never ranked."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from string import ascii_lowercase

from czsl_bench.errors import UserError, list_names, printable, suggestion
from czsl_bench.records.result_set import grouped
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.quotes import Quote, chosen_quotes
from czsl_bench.reporting.tables import Block, Cell, Line

Sources = Mapping[str, tuple[str, int]]  # see Slot.sources
log = logging.getLogger(__name__)


def matching_quotes(board: Leaderboard, wanted: Sequence[str]) -> list[Quote]:
    """Returns the quoted results that match the table's datasets and worlds, and logs a warning about the others."""
    quotes = chosen_quotes(wanted)
    cards = board.cards
    shown = []
    elsewhere = []
    for quote in quotes:
        if any(
            quote.world == ranking.world and cards.matches_dataset(quote, ranking.dataset) for ranking in board.rankings
        ):
            shown.append(quote)
        elif quote.place:
            known = {*cards.dataset_names(), *(result.run.dataset for result in board.scanned)}
            if not any(cards.matches_dataset(quote, dataset) for dataset in known):
                hint = suggestion(quote.dataset, known)
                raise UserError(f"{quote.place}: there is no dataset '{quote.dataset}', installed or with runs. {hint}")
            elsewhere.append(f"{quote.title} on {quote.dataset} in the {quote.world} world")
    # published.csv has many datasets for each method, so we warn only if none of a method's results is shown.
    elsewhere += sorted({quote.title for quote in quotes if not quote.place} - {quote.title for quote in shown})
    if elsewhere:
        log.warning(f"The table's datasets and worlds leave out these quoted rows: {list_names(elsewhere)}.")
    return shown


def _cells(quotes: Sequence[Quote], columns: Sequence[Sources], cards: Cards) -> tuple[list[Cell], list[Quote]]:
    """Returns the cells of one row, and the quotes that they came from."""
    cells, used = [], []
    for parts in columns:
        found = [
            (quote, value)
            for dataset, (key, k) in parts.items()
            for quote in quotes
            if cards.matches_dataset(quote, dataset) and (value := quote.metric(key, k)) is not None
        ]
        if parts and len(found) == len(parts):
            cells.append(Cell(f"{(mean := fmean(value for _, value in found)):.1f}", mean))
            used += [quote for quote, _ in found]
        else:
            cells.append(Cell() if parts else Cell(""))
    return cells, used


def by_source(quotes: Sequence[Quote], worlds: Sequence[str], columns: Sequence[Sources], cards: Cards) -> list[Block]:
    """Returns one block for each source.

    A result on the table's datasets is shown even if it has none of the table's metrics.
    """
    datasets = {dataset for sources in columns for dataset in sources}
    shown = [
        quote
        for quote in quotes
        if quote.world in worlds and any(cards.matches_dataset(quote, name) for name in datasets)
    ]
    blocks = []
    for origin, alike in grouped(shown, lambda quote: quote.origin).items():
        lines = [
            Line(method, printable(own[0].title), "", _cells(own, columns, cards)[0])
            for method, own in grouped(alike, lambda quote: quote.method).items()
        ]
        blocks.append(Block(printable(f"Quoted from {origin}"), printable(origin), lines))
    return blocks


def under_one_heading(blocks: Sequence[Block], heading: str) -> tuple[list[Block], list[str]]:
    """Merges the blocks of `by_source` into one, and returns it with its notes.

    A letter links each row to the note that gives its source and protocol.
    """
    if len(blocks) > len(ascii_lowercase):
        raise UserError(f"One heading can hold {len(ascii_lowercase)} sources, and these rows have {len(blocks)}.")
    letters = dict(zip(ascii_lowercase, blocks, strict=False))
    lines = [replace(line, marks=f"({letter})") for letter, block in letters.items() for line in block.lines]
    notes = [f"({letter}) {block.label}." for letter, block in letters.items()]
    return [Block(printable(heading), " ".join(notes), lines)], notes


def published(
    datasets: Sequence[str],
    worlds: Sequence[str],
    columns: Sequence[Sources],
    cards: Cards,
    title: Callable[[str], str],
) -> tuple[list[Block], list[str]]:
    """Returns a block of the installed methods' published results for each world, best first, and a note for each
    source.

    A number links each row to the notes of its sources.
    """
    sources: dict[str, int] = {}
    lines: dict[str, list[Line]] = {world: [] for world in worlds}
    for world in worlds:
        quotes = [
            quote for dataset in datasets for quote in sorted(cards.published(dataset, world).values(), key=_rank)
        ]
        for method, own in grouped(quotes, lambda quote: quote.method).items():
            cells, used = _cells(own, columns, cards)
            if numbers := {sources.setdefault(quote.origin, len(sources) + 1) for quote in used}:
                lines[world].append(Line(method, printable(title(method)), str(sorted(numbers)), cells))
    notes = [f"[{number}] {source}." for source, number in sources.items()]
    label = "Published, not ranked"
    labels = {world: f"{label}, {world} world" if len(worlds) > 1 else label for world in worlds}
    return [Block(labels[world], " ".join(notes), own) for world, own in lines.items() if own], notes


def _rank(quote: Quote) -> float:
    return -(quote.metrics.get("test_auc@1") or quote.metrics.get("test_auc@3", 0))
