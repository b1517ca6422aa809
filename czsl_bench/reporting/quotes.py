"""Figures from papers: the table that comes with the harness, and a user's own."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.data.csv_files import read_csv, tidy
from czsl_bench.errors import UserError, suggestion
from czsl_bench.reporting.rows import FIGURES

_SHIPPED = Path(__file__).with_name("published.csv")
_NO_FIGURE = ("", "-", "–", "—", "n/a", "na")
_MOST_ROWS = 10_000


@dataclass(frozen=True)
class Quote:
    method: str
    title: str
    dataset: str
    world: str
    source: str
    protocol: str
    figures: Mapping[str, float]  # under the keys of FIGURES; one with no @k is at the dataset's k
    run_as: str = ""  # the method whose authors' protocol gave them, if that is known

    def figure(self, key: str, k: int) -> float | None:
        return self.figures.get(key, self.figures.get(key.removesuffix(f"@{k}")))

    @property
    def origin(self) -> str:
        return f"{self.source}: {', '.join(filter(None, [self.protocol, f'{self.world} world']))}"


@functools.cache
def shipped() -> list[Quote]:
    return read_quotes(_SHIPPED)


def chosen_quotes(wanted: Sequence[str]) -> list[Quote]:
    """Each is a method of the shipped table, by its name or title; or a file."""
    quotes = []
    for name in wanted:
        if name.lower().endswith((".csv", ".tsv", ".txt")) or Path(name).is_file():
            quotes += read_quotes(Path(name).expanduser())
        elif found := [quote for quote in shipped() if tidy(name) in (quote.method, tidy(quote.title), "all")]:
            quotes += found
        else:
            hint = suggestion(name, {quote.method for quote in shipped()})
            raise UserError(f"No published figures come with '{name}'. {hint} For your own, give a CSV file.")
    return list({id(quote): quote for quote in quotes}.values())


def read_quotes(path: Path) -> list[Quote]:
    table = read_csv(path, ["method", "dataset"], lambda _: False)
    names = [tidy(cell) for cell in table.header]
    figure_keys = {name: key for name in names if (key := _figure_key(name))}
    if not figure_keys:
        raise UserError(f"{path} has no column of figures. Name them as auc, hm, seen, unseen or val_auc@3.")
    if len(set(figure_keys.values())) < sum(name in figure_keys for name in names):
        raise UserError(f"{path} has two columns for one figure. Keep one.")
    quotes: dict[tuple[str, ...], Quote] = {}
    for line, cells in table.rows:
        row, where = dict(zip(names, cells, strict=True)), f"{path}, line {line}"
        if (world := tidy(row.get("world") or "closed").removesuffix("world").strip(" -")) not in ("closed", "open"):
            raise UserError(f"{where}: the world is '{row['world']}'. Write closed or open.")
        figures = {
            key: _percent(row[name], where) for name, key in figure_keys.items() if tidy(row[name]) not in _NO_FIGURE
        }
        method, dataset, source = tidy(row["method"]), tidy(row["dataset"]), row.get("source") or path.name
        protocol = row.get("protocol") or row.get("backbone", "")
        quote = Quote(
            method, row.get("title") or row["method"], dataset, world, source, protocol, figures, row.get("run_as", "")
        )
        if quotes.setdefault((method, dataset, world, source, protocol), quote) != quote:
            raise UserError(f"{where}: {quote.title} on {dataset} is there already, with other figures. Keep one.")
        if len(quotes) > _MOST_ROWS:
            raise UserError(f"{path} has more than {_MOST_ROWS:,} rows, which is the limit.")
    return list(quotes.values())


def _figure_key(column: str) -> str | None:
    key = re.sub(r"\s*\(?%\)?$", "", column).replace(" ", "_")
    key = key if key.startswith(("val_", "test_")) else f"test_{key}"
    return key if key in FIGURES or f"{key}@1" in FIGURES else None


def _percent(cell: str, where: str) -> float:
    if not re.fullmatch(r"\d+([.,]\d+)?\s*%?", cell) or (value := float(cell.rstrip("% ").replace(",", "."))) > 100:
        raise UserError(f"{where}: '{cell}' is not a figure. Write a number from 0 to 100, or leave it empty.")
    return value
