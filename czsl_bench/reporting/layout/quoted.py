"""The blocks of figures from papers. They are never bold, and never ranked."""

from collections.abc import Callable, Sequence
from statistics import fmean

from czsl_bench.errors import printable
from czsl_bench.reporting.cards import Cards
from czsl_bench.reporting.layout.averages import Parts
from czsl_bench.reporting.quotes import Quote
from czsl_bench.reporting.rows import grouped
from czsl_bench.reporting.tables import Block, Cell, Line


def _cells(quotes: Sequence[Quote], figures: Sequence[Parts], cards: Cards) -> tuple[list[Cell], list[Quote]]:
    """One line's, and the quotes that they came from."""
    cells, used = [], []
    for parts in figures:
        found = [
            (quote, value)
            for dataset, (key, k) in parts.items()
            for quote in quotes
            if cards.is_on(quote, dataset) and (value := quote.figure(key, k)) is not None
        ]
        if parts and len(found) == len(parts):
            cells.append(Cell(f"{(mean := fmean(value for _, value in found)):.1f}", mean))
            used += [quote for quote, _ in found]
        else:
            cells.append(Cell() if parts else Cell(""))
    return cells, used


def by_source(quotes: Sequence[Quote], worlds: Sequence[str], figures: Sequence[Parts], cards: Cards) -> list[Block]:
    blocks = []
    for origin, alike in grouped(
        (quote for quote in quotes if quote.world in worlds), lambda each: each.origin
    ).items():
        lines = [
            Line(method, printable(own[0].title), "", cells)
            for method, own in grouped(alike, lambda quote: quote.method).items()
            for cells, used in [_cells(own, figures, cards)]
            if used
        ]
        blocks += [Block(printable(f"Quoted from {origin}"), printable(origin), lines)] if lines else []
    return blocks


def published(
    datasets: Sequence[str], worlds: Sequence[str], figures: Sequence[Parts], cards: Cards, title: Callable[[str], str]
) -> tuple[list[Block], list[str]]:
    """For each world, those of the installed methods, best first; and a note for each source."""
    sources, lines = dict[str, int](), {world: list[Line]() for world in worlds}
    for world in worlds:
        quotes = [
            quote for dataset in datasets for quote in sorted(cards.published(dataset, world).values(), key=_rank)
        ]
        for method, own in grouped(quotes, lambda quote: quote.method).items():
            cells, used = _cells(own, figures, cards)
            if numbers := {sources.setdefault(quote.origin, len(sources) + 1) for quote in used}:
                lines[world].append(Line(method, printable(title(method)), str(sorted(numbers)), cells))
    notes = [f"[{number}] {source}." for source, number in sources.items()]
    labels = {world: "Published, not ranked" + f", {world} world" * (len(worlds) > 1) for world in worlds}
    return [Block(labels[world], " ".join(notes), own) for world, own in lines.items() if own], notes


def _rank(quote: Quote) -> float:
    return -(quote.figures.get("test_auc@1") or quote.figures.get("test_auc@3", 0))
