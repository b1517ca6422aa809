"""Computes the cells of one column within one block, and decides which of them are bold."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from czsl_bench.errors import printable
from czsl_bench.evaluation.statistics import Seeds, tied_with_best
from czsl_bench.records.conditions import as_typed, versioned_in
from czsl_bench.records.result_set import ResultSet, grouped
from czsl_bench.reporting.columns import seeds_of
from czsl_bench.reporting.layout.blocks import Entry
from czsl_bench.reporting.layout.slots import SEEDS, Slot
from czsl_bench.reporting.tables import Cell, Style


def column_cells(entries: Sequence[Entry], slot: Slot, style: Style, user_order: Mapping[ResultSet, int]) -> list[Cell]:
    """Returns one cell for each entry. `user_order` gives each experiment's position in the user's order."""
    if slot is SEEDS:
        return [_across_datasets([len(result.records) for result in entry.results.values()]) for entry in entries]
    if not slot.sources:
        key = slot.column.key
        return [_across_datasets([_setting(result, key) for result in entry.results.values()]) for entry in entries]
    found = {entry: seeds for entry in entries if (seeds := _seeds(entry, slot)).values}
    competing = _competing(list(found), slot, user_order)
    bold, underlined = _highlighted({entry: found[entry] for entry in competing}, style.highlight)
    cells = {}
    for entry, seeds in found.items():
        std = seeds.std if style.std and slot.column.kind == "metric" else None
        muted = slot.column.kind == "metric" and entry not in competing
        cells[entry] = Cell(slot.column.text(seeds.mean), seeds.mean, std, entry in bold, entry in underlined, muted)
    return [cells.get(entry, Cell()) for entry in entries]


def _setting(result: ResultSet, key: str) -> Any:
    """Returns a setting's value. A file or a backbone whose content has changed is shown with its version."""
    condition = result.conditions.get(key)
    if any(content.versions > 1 for content in versioned_in(condition)):
        return as_typed(condition)
    return result.settings.get(key)


def _setting_text(value: Any) -> str:
    if isinstance(value, bool):
        return "✓" if value else "✗"
    return "-" if value is None else printable(as_typed(value))


def _across_datasets(values: Sequence[Any]) -> Cell:
    """Returns a cell with the common value, or with each dataset's value if they differ."""
    texts = [_setting_text(value) for value in values]
    return Cell(texts[0], values[0]) if len(set(texts)) == 1 else Cell(" / ".join(texts), " / ".join(texts))


def _seeds(entry: Entry, slot: Slot) -> Seeds:
    """Returns the seeds' values for one cell.

    A mean over datasets is computed for each seed. If the datasets have different seeds, there is only one value, and
    so no standard deviation.
    """
    if not slot.sources.keys() <= entry.results.keys():
        return Seeds([])
    each = [seeds_of(entry.results[dataset], key) for dataset, (key, _) in slot.sources.items()]
    if len(each) == 1:
        return each[0]
    if not all(seeds.values for seeds in each):
        return Seeds([])
    if len({tuple(entry.results[dataset].records) for dataset in slot.sources}) > 1:
        return Seeds([fmean(seeds.mean for seeds in each)])
    return Seeds([fmean(values) for values in zip(*(seeds.values for seeds in each), strict=True)], each[0].exact)


def _competing(entries: list[Entry], slot: Slot, user_order: Mapping[ResultSet, int]) -> list[Entry]:
    """Returns the entries that may be highlighted.

    On test, only a method's best experiment on val competes. Experiments that the user listed one by one all compete.
    """
    if slot.column.kind != "metric":
        return []
    if slot.column.split == "val":
        return entries

    def val_order(entry: Entry) -> tuple[bool, float, str]:
        results = [entry.results[dataset] for dataset in slot.sources]
        outdated = any(result.marks.outdated for result in results)
        return outdated, -fmean(result.auc("val").mean for result in results), results[0].identity

    groups = grouped(entries, lambda entry: (entry.first.method, user_order.get(entry.first)))
    return [own[0] if len(own) == 1 else min(own, key=val_order) for own in groups.values()]


def _highlighted(competing: Mapping[Entry, Seeds], highlight: str) -> tuple[set[Entry], set[Entry]]:
    """Returns the bold entries and the underlined entries."""
    if len(competing) < 2 or highlight == "none":
        return set(), set()
    if highlight == "ties":
        ties = tied_with_best(list(competing.values()))
        return {entry for entry, tied in zip(competing, ties, strict=True) if tied}, set()
    by_printed = grouped(competing, lambda entry: round(competing[entry].mean, 1))
    best, *others = (set(by_printed[value]) for value in sorted(by_printed, reverse=True))
    return best, others[0] if others else set()


def mean_ranks(columns: Sequence[Sequence[Cell]]) -> dict[int, float]:
    """Returns each row's mean rank over these columns, by row index.

    Ranks use the printed values, and only the rows that have a value in every column are ranked.
    """
    columns = [column for column in columns if any(cell.value is not None for cell in column)]
    if not columns:
        return {}
    complete_rows = [at for at in range(len(columns[0])) if all(column[at].value is not None for column in columns)]
    ranks: dict[int, list[float]] = {at: [] for at in complete_rows}
    for column in columns:
        by_printed = grouped(complete_rows, lambda at: round(column[at].value, 1))  # noqa: B023 (it is called here)
        ahead = 0
        for value in sorted(by_printed, reverse=True):
            for at in by_printed[value]:
                ranks[at].append(ahead + (len(by_printed[value]) + 1) / 2)  # equal values share their ranks
            ahead += len(by_printed[value])
    return {at: fmean(own) for at, own in ranks.items()}
