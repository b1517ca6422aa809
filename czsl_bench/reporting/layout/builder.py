"""Lays the tidy frame out: a table for each ranking, or a paper's one table with the datasets side by side."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from czsl_bench.errors import count, printable
from czsl_bench.reporting import marks
from czsl_bench.reporting.cards import OTHER_SPLIT, Cards
from czsl_bench.reporting.columns import Column, Slot, ablated, default_names, known_settings
from czsl_bench.reporting.frame import LESS_PUBLISHED, OURS, mean_ranks, tidy
from czsl_bench.reporting.layout import blocks, notes, quoted
from czsl_bench.reporting.layout.averages import AVERAGE, averaged
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.rows import Row, as_typed, grouped
from czsl_bench.reporting.tables import Block, Cell, Heading, Line, Style, Table
from czsl_bench.reporting.where import full_key

_N = Slot("", Column("setting", "n"), Heading("n", "n"))
_MEAN_RANK = Slot("", Column("setting", "mean_rank"), Heading("mean_rank", "Mean rank"))


def _across_datasets(values: Sequence[Any]) -> Cell:
    """One value, or each dataset's if they differ."""
    texts = [
        "-" if value is None else "✗✓"[value] if isinstance(value, bool) else printable(as_typed(value))
        for value in values
    ]
    return Cell(texts[0], values[0]) if len(set(texts)) == 1 else Cell(" / ".join(texts), " / ".join(texts))


def _in_block(label: str) -> str:
    return f" ({label[:1].lower()}{label[1:]})"


def _place(ranking: Ranking) -> tuple[str, int]:
    return ranking.run.content.split, ranking.run.k


class Layout:
    def __init__(self, board: Leaderboard, style: Style) -> None:
        self.board, self.style, self.cards, self.paper = board, style, Cards(), style.layout == "paper"
        self.title: Callable[[str], str] = self.cards.title if self.paper or style.report else str
        self.dataset_title: Callable[[str], str] = self.cards.dataset_title if self.paper or style.report else str
        self._settings = known_settings(board.rows, [*style.columns, *style.labels])
        only_settings = all(Column.named(name, 1, self._settings).kind == "setting" for name in style.columns)
        usual = "report" if style.report and not self.paper else style.layout
        self.columns = {  # by split and k
            place: [
                Column.named(name, own[0].run.k, self._settings)
                for name in (*style.columns, *(default_names(usual, own) if only_settings else ()))
            ]
            for place, own in grouped(board.rankings, _place).items()
        }
        keys = {column.key for columns in self.columns.values() for column in columns if column.kind != "setting"}
        self.frame = tidy(board, sorted(keys), self.cards if style.published else None, tested=True)
        self.found: dict[tuple[Any, ...], Any] = {
            (line.kind, line.dataset, line.id, line.key): line for line in self.frame.itertuples()
        }

    def tables(self) -> list[Table]:
        if self.paper:
            return [self._table(self.board.rankings, blocks.joined(self.board.rankings))]
        return [self._table([ranking], {"": [ranking]}) for ranking in self.board.rankings]

    def _slots(self, rankings: Sequence[Ranking]) -> list[Slot]:
        slots = []
        for dataset, places in grouped(rankings, lambda ranking: ranking.dataset).items():
            k, own = places[-1].run.k, [column for ranking in places for column in self.columns[_place(ranking)]]
            ablation = [] if self.style.columns else [Column("setting", key) for key in ablated(rankings)]
            for column in [*ablation, *own]:
                if column.kind == "setting":
                    slots.append(Slot("", column, Heading(column.key, printable(column.key), is_text=True)))
                elif self.paper:
                    name = ("Val " if column.part == "val" else "") + column.heading(column.k not in (0, k))
                    group = printable(self.dataset_title(dataset)) + ("" if k == 1 else f" (top {k})")
                    slots.append(Slot(dataset, column, Heading(f"{dataset}/{column.key}", name, group)))
                else:
                    with_k = column.metric.startswith("auc") or (column.kind == "figure" and (column.k, k) != (1, 1))
                    slots.append(
                        Slot(dataset, column, Heading(column.key, column.heading(with_k), column.part.title()))
                    )
        if self.style.average:
            first = [slot for slot in slots if slot.dataset == rankings[0].dataset and slot.column.kind == "figure"]
            slots += [
                Slot(AVERAGE, slot.column, Heading(f"mean/{slot.column.key}", slot.heading.name, "Mean"))
                for slot in first
            ]
        return sorted(dict.fromkeys(slots), key=lambda slot: self.paper and bool(slot.dataset))

    def _cell(self, kind: str, identity: str | None, slot: Slot) -> Cell:
        if (line := self.found.get((kind, slot.dataset, identity, slot.column.key))) is None:
            return Cell() if slot.dataset else Cell("")
        if kind == LESS_PUBLISHED:
            return Cell(f"{line.mean:+z.1f}", line.mean)
        std = line.std if self.style.std and slot.column.kind == "figure" and not pd.isna(line.std) else None
        top2 = self.style.highlight == "top2"
        bold = line.place == 1 if top2 else line.tied and self.style.highlight == "ties"
        return Cell(slot.column.text(line.mean), line.mean, std, bold, top2 and line.place == 2)

    def _own_cell(self, entry: blocks.Entry, slot: Slot) -> Cell:
        if slot == _N:
            return _across_datasets([len(row.records) for row in entry.rows.values()])
        if slot.column.kind == "setting":
            return _across_datasets([row.settings.get(slot.column.key) for row in entry.rows.values()])
        return self._cell(OURS, entry.identity(slot.dataset), slot)

    def mean_ranks(self, lines: Sequence[Sequence[Row]], rankings: Sequence[Ranking]) -> dict[int, float]:
        """By each line's place, over the figures that these rankings show."""
        shown = [(slot.dataset, slot.column.key) for slot in self._slots(rankings)]
        line_of = {row.identity: line for line, rows in enumerate(lines) for row in rows}
        return mean_ranks(self.frame[self.frame.set_index(["dataset", "key"]).index.isin(shown)], line_of)

    def _parts(self, slot: Slot) -> dict[str, tuple[str, int]]:
        """By dataset, the figure that a slot takes from it, and its k. An average takes the same column of each."""
        places = {ranking.dataset: _place(ranking) for ranking in self.board.rankings}
        if slot.dataset != AVERAGE:
            return {slot.dataset: (slot.column.key, places[slot.dataset][1])} if slot.dataset else {}
        first = next(self.columns[place] for place in self.columns if slot.column in self.columns[place])
        at = first.index(slot.column)
        return {name: ((self.columns[place][at:] or [slot.column])[0].key, place[1]) for name, place in places.items()}

    def _labelled(self, slots: Sequence[Slot]) -> list[Heading]:
        keys = {slot.column.key for slot in slots} | {slot.column.metric for slot in slots if slot.column.metric}
        labels = {full_key(name, {*keys, *self._settings}): text for name, text in self.style.labels.items()}
        return [
            replace(slot.heading, name=printable(text))
            if (text := labels.get(slot.column.key, labels.get(slot.column.metric)))
            else slot.heading
            for slot in slots
        ]

    def _name(self, entry: blocks.Entry, slots: Sequence[Slot]) -> str:
        return printable(entry.name(self.title, [slot.column.key for slot in slots]))

    def _lines(self, entries: Sequence[blocks.Entry], slots: Sequence[Slot], rankings: Sequence[Ranking]) -> list[Line]:
        rows, lines = [list(entry.rows.values()) for entry in entries], []
        ranks = self.mean_ranks(rows, rankings) if self.style.mean_rank else {}
        means = {slot: averaged(entries, self._parts(slot), self.style) for slot in slots if slot.dataset == AVERAGE}
        for at, (entry, own) in enumerate(zip(entries, rows, strict=True)):
            rank = Cell(f"{ranks[at]:.2f}", ranks[at]) if at in ranks else Cell()
            cells = [
                rank if slot == _MEAN_RANK else means[slot][at] if slot in means else self._own_cell(entry, slot)
                for slot in slots
            ]
            lines.append(
                Line(entry.first.run.method, self._name(entry, slots), notes.signs(own), cells, marks.values(own))
            )
        return lines

    def _table(self, rankings: Sequence[Ranking], groups: dict[str, list[Ranking]]) -> Table:
        style, datasets = self.style, list(dict.fromkeys(ranking.dataset for ranking in rankings))
        entries = {label: blocks.entries(group, self.board.asked) for label, group in groups.items()}
        placed = [
            (entry, _in_block(label) if at else "") for at, label in enumerate(groups) for entry in entries[label]
        ]
        names = {
            row: notes.Place(entry.name(self.title), place, self.dataset_title(dataset))
            for entry, place in placed
            for dataset, row in entry.rows.items()
        }
        counts = {len(row.records) for row in names if row.marks.trained}
        seeds = count(min(counts), "seed") if self.paper and len(counts) == 1 else None
        slots = self._slots(rankings) if seeds else [_N, *self._slots(rankings)]
        if style.mean_rank:
            slots.append(_MEAN_RANK)
        protocols = {label: printable(blocks.protocol_of(group, self.dataset_title)) for label, group in groups.items()}
        body = [
            Block(printable(label) if len(groups) > 1 else "", protocols[label], self._lines(own, slots, rankings))
            for label, own in entries.items()
        ]

        remarks = [notes.how_to_read(style, seeds or "n seeds", len(groups)), *notes.on_rows(names, style)]
        remarks += notes.on_columns([slot.column for slot in slots], names, style)
        if len(groups) > 1:
            first = next(iter(groups.values()))
            remarks += [f"{label}: {protocols[label]}.{blocks.contrast(own, first)}" for label, own in groups.items()]
        if not self.paper:
            remarks += notes.on_schedules(names) + notes.on_ranking(rankings[0])
        figures, worlds = [self._parts(slot) for slot in slots], list(dict.fromkeys(each.world for each in rankings))
        body += quoted.by_source(style.quotes, worlds, figures, self.cards)
        if style.average:
            remarks.append("Mean: over the datasets, for the rows that have them all.")
        if style.published:
            published, sources = quoted.published(datasets, worlds, figures, self.cards, self.title)
            gaps, departures = self._gaps(placed, names, slots)
            if published and not gaps and not all(ranking.run.published_split for ranking in rankings):
                departures = [f"Unlike the published runs: {OTHER_SPLIT}."]
            remarks += [*sources, *departures] or ["No published figures are known for these columns."]
            body += published
            if gaps:
                body.append(Block("Our mean less the published figure", " ".join(departures), gaps))
        return Table(
            printable(", ".join(map(self.dataset_title, datasets))),
            body[0].protocol if len(groups) == 1 else f"{len(groups)} protocols, each ranked apart",
            self._labelled(slots),
            body,
            list(map(printable, remarks)),
        )

    def _gaps(
        self, placed: Sequence[tuple[blocks.Entry, str]], names: notes.Names, slots: Sequence[Slot]
    ) -> tuple[list[Line], list[str]]:
        """The lines of our means less the published figures, and notes on what else differs."""
        lines, compared = [], dict[Row, str]()
        for entry, place in placed:
            cells = [self._cell(LESS_PUBLISHED, entry.identity(slot.dataset), slot) for slot in slots]
            if datasets := [slot.dataset for slot, cell in zip(slots, cells, strict=True) if cell.value is not None]:
                lines.append(Line(entry.first.run.method, self._name(entry, ()) + printable(place), "", cells))
                compared |= {entry.rows[dataset]: dataset for dataset in datasets}
        return lines, notes.on_departures(compared, names, self.cards)
