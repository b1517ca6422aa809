"""A column's mean over the datasets of a paper's table."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from czsl_bench.evaluation.statistics import Seeds, tied_with_best
from czsl_bench.reporting.layout.blocks import Entry
from czsl_bench.reporting.rows import measured
from czsl_bench.reporting.tables import Cell, Style

AVERAGE = "/mean"  # no dataset can have this name
Parts = Mapping[str, tuple[str, int]]  # by dataset: a figure's key, and the dataset's k


def averaged(entries: Sequence[Entry], parts: Parts, style: Style) -> list[Cell]:
    found = {at: seeds for at, entry in enumerate(entries) if (seeds := _seeds(entry, parts)).values}
    ties = dict(zip(found, tied_with_best(list(found.values())), strict=True)) if len(found) > 1 else {}
    order = sorted({round(seeds.mean, 1) for seeds in found.values()}, reverse=True)
    cells = [Cell()] * len(entries)
    for at, seeds in found.items():
        place = order.index(round(seeds.mean, 1)) if style.highlight == "top2" and ties else None
        bold = place == 0 or (style.highlight == "ties" and ties.get(at, False))
        cells[at] = Cell(f"{seeds.mean:.1f}", seeds.mean, seeds.std if style.std else None, bold, place == 1)
    return cells


def _seeds(entry: Entry, parts: Parts) -> Seeds:
    """Each seed's own mean. Where the datasets have other seeds, there is one value and no spread."""
    if not all(dataset in entry.rows and entry.rows[dataset].seeds(key).values for dataset, (key, _) in parts.items()):
        return Seeds([])
    rows = [(entry.rows[dataset], key) for dataset, (key, _) in parts.items()]
    if len({tuple(row.records) for row, _ in rows}) > 1:
        return Seeds([fmean(row.seeds(key).mean for row, key in rows)])
    values = [fmean(measured(row.records[seed], key) or 0 for row, key in rows) for seed in entry.first.records]
    return Seeds(values, exact=not entry.first.marks.trained)
