"""Builds the tables: one for each ranking, or one table for a paper with the datasets side by side."""

from collections.abc import Callable, Sequence

from czsl_bench.errors import pluralize, printable
from czsl_bench.records.result_set import ResultSet
from czsl_bench.reporting import marks
from czsl_bench.reporting.columns import FILTERED
from czsl_bench.reporting.installed_cards import OTHER_SPLIT
from czsl_bench.reporting.layout import blocks, notes, quoted
from czsl_bench.reporting.layout.cells import column_cells, mean_ranks
from czsl_bench.reporting.layout.slots import MEAN_RANK, SEEDS, Slot, Slots
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.tables import Block, Cell, Line, Style, Table

Placed = Sequence[tuple[blocks.Entry, str]]  # each entry with its block's label, which is empty in the first block


class Layout:
    """Builds the tables of a leaderboard in the given style."""

    def __init__(self, board: Leaderboard, style: Style, dataset_title: Callable[[str], str] | None = None) -> None:
        self.board = board
        self.style = style
        self.cards = board.cards
        self.paper = style.layout == "paper"
        uses_titles = self.paper or style.purpose == "report"
        self.title: Callable[[str], str] = self.cards.title if uses_titles else str
        self.dataset_title = dataset_title or (self.cards.dataset_title if uses_titles else str)
        self.slots = Slots(board, style, self.dataset_title)

    def tables(self) -> list[Table]:
        """Returns one table for each ranking, or a single table in the paper layout."""
        if self.paper:
            return [self._table(self.board.rankings, blocks.labelled_blocks(self.board.rankings))]
        return [self._table([ranking], {"": [ranking]}) for ranking in self.board.rankings]

    def entries(self, rankings: Sequence[Ranking]) -> Sequence[blocks.Entry]:
        """Returns the rows of one block."""
        return blocks.entries(rankings, self.board)

    def family(self, result: ResultSet) -> str:
        """Returns the name under which a note refers to all experiments of this experiment's method."""
        return self.title(result.method)

    def val_rank_notes(self, places: notes.Places) -> list[str]:
        """Returns notes on the val rank of experiments whose method has others that the table does not show."""
        return notes.on_val_rank(notes.with_hidden_alternatives(places), places)

    def _table(self, rankings: Sequence[Ranking], groups: dict[str, list[Ranking]]) -> Table:
        entries = {label: self.entries(group) for label, group in groups.items()}
        placed = [
            (entry, _in_block(label) if at else "") for at, label in enumerate(groups) for entry in entries[label]
        ]
        places = {
            result: notes.Place(self.family(result), entry.name(self.title), block, self.dataset_title(dataset))
            for entry, block in placed
            for dataset, result in entry.results.items()
        }
        counts = {len(result.records) for result in places if result.marks.trained}
        seeds = pluralize(min(counts), "seed") if self.paper and len(counts) == 1 else None
        slots = self.slots.of(rankings) if seeds else [SEEDS, *self.slots.of(rankings)]
        protocols = {label: printable(blocks.protocol_of(group, self.dataset_title)) for label, group in groups.items()}
        body = [
            Block(printable(label) if len(groups) > 1 else "", protocols[label], self._lines(own, slots))
            for label, own in entries.items()
        ]
        if self.style.mean_rank:
            slots.append(MEAN_RANK)

        explanations = notes.on_cells(
            [cell for block in body for line in block.lines for cell in line.cells], self.style, seeds
        )
        explanations += notes.on_choice(entries.values(), places, self.board.user_order, self.style)
        remarks = [*explanations, *self.val_rank_notes(places)]
        remarks += notes.on_marks(places) + notes.on_columns(slots, places)
        if len(groups) > 1:
            remarks += notes.on_blocks(groups, protocols)
        if not self.paper:
            remarks += notes.on_schedules(places, slots) + notes.on_ranking(rankings[0])

        datasets = list(dict.fromkeys(ranking.dataset for ranking in rankings))
        worlds = list(dict.fromkeys(ranking.world for ranking in rankings))
        sources = [slot.sources for slot in slots]
        from_papers = quoted.by_source(self.style.quotes, worlds, sources, self.cards)
        if from_papers and self.style.quote_heading:
            from_papers, origins = quoted.under_one_heading(from_papers, self.style.quote_heading)
            remarks += origins
        body += from_papers
        if self.style.published:
            published, papers = quoted.published(datasets, worlds, sources, self.cards, self.title)
            leads, departures = self._differences_from_published(placed, places, slots)
            if published and not leads and not all(ranking.run.published_split for ranking in rankings):
                departures = [f"Unlike the published runs: {OTHER_SPLIT}."]
            remarks += [*papers, *departures] or ["No published results are known for these columns."]
            body += published
            if leads:
                body.append(Block("Our mean minus the published result", " ".join(departures), leads))
        return Table(
            printable(", ".join(map(self.dataset_title, datasets))),
            body[0].protocol if len(groups) == 1 else f"{len(groups)} protocols, each ranked apart",
            self.slots.headings(slots),
            body,
            list(map(printable, remarks)),
            glossary=_glossary(slots, list(places)) if self.style.purpose == "report" else {},
            explanations=explanations,
        )

    def _lines(self, entries: Sequence[blocks.Entry], slots: Sequence[Slot]) -> list[Line]:
        columns = [column_cells(entries, slot, self.style, self.board.user_order) for slot in slots]
        if self.style.mean_rank:
            ranked = [slot.column.kind == "metric" and not slot.is_mean for slot in slots]
            ranks = mean_ranks([column for column, counts in zip(columns, ranked, strict=True) if counts])
            columns.append(
                [Cell(f"{ranks[at]:.2f}", ranks[at]) if at in ranks else Cell() for at in range(len(entries))]
            )
        shown = [slot.column.key for slot in slots]
        lines = []
        for entry, cells in zip(entries, zip(*columns, strict=True), strict=True):
            results = list(entry.results.values())
            name = printable(entry.name(self.title, shown))
            lines.append(Line(entry.first.method, name, marks.signs(results), list(cells), results))
        return lines

    def _differences_from_published(
        self, placed: Placed, places: notes.Places, slots: Sequence[Slot]
    ) -> tuple[list[Line], list[str]]:
        """Returns the rows of our means minus the published results, and notes on how the runs differ."""
        lines = []
        compared: dict[ResultSet, str] = {}
        for entry, block in placed:
            cells = []
            for slot in slots:
                lead = None
                dataset = next(iter(slot.sources), None)
                if dataset in entry.results and not slot.is_mean:
                    lead = self.cards.difference_from_published(entry.results[dataset], dataset, slot.column.key)
                    if lead is not None:
                        compared[entry.results[dataset]] = dataset
                blank = Cell() if slot.sources else Cell("")
                cells.append(blank if lead is None else Cell(f"{lead:+z.1f}", lead))
            if any(cell.value is not None for cell in cells):
                lines.append(Line(entry.first.method, printable(entry.name(self.title) + block), "", cells))
        return lines, notes.on_published_differences(compared, places, self.cards)


def _in_block(label: str) -> str:
    return f" ({label[:1].lower()}{label[1:]})"


def _glossary(slots: Sequence[Slot], results: Sequence[ResultSet]) -> dict[str, str]:
    """Returns the explanation of each column and sign that the table shows."""
    terms = {}
    for slot in slots:
        if slot is SEEDS:
            terms["n"] = "The number of finished seeds. A seed is one training run with its own random draws."
        elif slot is MEAN_RANK:
            terms["Mean rank"] = "A row's mean place over the metrics shown. 1 is the best."
        else:
            terms[printable(slot.column.term)] = slot.column.explanation
        if slot.column.filtered:
            terms["Filtered"] = FILTERED
    signs = marks.signs(results)
    return terms | {mark.sign: mark.explanation for mark in marks.MARKS.values() if mark.sign and mark.sign in signs}
