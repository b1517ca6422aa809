"""Reads results quoted from papers, from the built-in published.csv or from a user's CSV file."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from czsl_bench.data.csv_files import CsvFile, read_csv, tidy
from czsl_bench.errors import UserError, closest, suggestion
from czsl_bench.evaluation.metrics import METRICS
from czsl_bench.reporting.columns import METRIC_KEYS, OPTIONAL_METRIC_KEYS

_BUILT_IN_FILE = Path(__file__).with_name("published.csv")
_TEXT_COLUMNS = ("method", "dataset", "world", "source", "protocol", "backbone")
_BUILT_IN_COLUMNS = (*_TEXT_COLUMNS, "title", "run_as")
_KEYS = {*METRIC_KEYS, *OPTIONAL_METRIC_KEYS}
_NO_NUMBER = ("", "-", "–", "—", "n/a", "na")
_MAX_ROWS = 10_000


@dataclass(frozen=True)
class Quote:
    """One method's results on one dataset and in one world, as a paper reports them."""

    method: str
    title: str
    dataset: str
    world: str
    source: str
    protocol: str
    metrics: Mapping[str, float]  # by their JSON keys; a key without @k means the dataset's k
    run_as: str = ""  # the method whose authors' protocol produced these results, if it is known
    place: str = field(default="", compare=False)  # its file and line, if it is from the user's own file

    def metric(self, key: str, k: int) -> float | None:
        """Returns the quoted value of a metric, or None. `k` is the dataset's k."""
        return self.metrics.get(key, self.metrics.get(key.removesuffix(f"@{k}")))

    @property
    def origin(self) -> str:
        """The source and the protocol, as one line of text."""
        return f"{self.source}: {', '.join(filter(None, [self.protocol, f'{self.world} world']))}"


@functools.cache
def built_in_quotes() -> list[Quote]:
    """Returns the published results that come with czsl-bench."""
    return read_quotes(_BUILT_IN_FILE)


def chosen_quotes(wanted: Sequence[str]) -> list[Quote]:
    """Returns the quoted results that the user asked for.

    Each name is a file, or the name or title of a method in published.csv.
    """
    quotes = []
    for name in wanted:
        if name.lower().endswith((".csv", ".tsv", ".txt")) or os.path.isfile(name):
            quotes += read_quotes(Path(name).expanduser())
        elif found := [quote for quote in built_in_quotes() if tidy(name) in (quote.method, tidy(quote.title), "all")]:
            quotes += found
        else:
            hint = suggestion(name, {quote.method for quote in built_in_quotes()})
            raise UserError(f"No published results come with '{name}'. {hint} To quote others, give a CSV file.")
    return list({id(quote): quote for quote in quotes}.values())


def read_quotes(path: Path) -> list[Quote]:
    """Reads a CSV file of quoted results. Raises UserError for any column or row that would not be used."""
    table = read_csv(path, ["method", "dataset"], lambda _: False)
    is_built_in = path == _BUILT_IN_FILE
    names = [tidy(cell) for cell in table.header]
    metric_keys = _metric_columns(table, _BUILT_IN_COLUMNS if is_built_in else _TEXT_COLUMNS)
    quotes: dict[tuple[str, ...], Quote] = {}
    for line, cells in table.rows:
        row = dict(zip(names, cells, strict=True))
        place = f"{path}, line {line}"
        if stray := [cell for name, cell in zip(names, cells, strict=True) if cell and not name]:
            raise UserError(f"{place}: '{stray[0]}' is in a column without a heading. Name the column or delete it.")
        world = tidy(row.get("world") or "closed").removesuffix("world").strip(" -")
        if world not in ("closed", "open"):
            raise UserError(f"{place}: the world is '{row['world']}'. Write closed or open.")
        given = {name: row[name] for name in metric_keys if tidy(row[name]) not in _NO_NUMBER}
        values = {metric_keys[name]: _percent(cell, place) for name, cell in given.items()}
        says_percent = any("%" in text for text in (*given, *given.values()))
        if not is_built_in and not says_percent and 0 < max(values.values(), default=0) <= 1:
            raise UserError(
                f"{place}: no number is above 1, so they look like fractions. Write them in percent, such as 84.3. "
                "If they are in percent already, write % after one."
            )
        method = tidy(row["method"])
        dataset = tidy(row["dataset"])
        source = row.get("source") or path.name
        protocol = ", ".join(filter(None, [row.get("backbone"), row.get("protocol")]))
        title = row.get("title") or row["method"]
        run_as = row.get("run_as", "")
        quote = Quote(method, title, dataset, world, source, protocol, values, run_as, "" if is_built_in else place)
        if quotes.setdefault((method, dataset, world, source, protocol), quote) != quote:
            raise UserError(f"{place}: {quote.title} on {dataset} is there already, with other results. Keep one.")
        if len(quotes) > _MAX_ROWS:
            raise UserError(f"{path} has more than {_MAX_ROWS:,} rows, which is the limit.")
    if not quotes:
        raise UserError(f"{path} has a header and no rows. Add a row for each quoted result.")
    return list(quotes.values())


def _metric_columns(table: CsvFile, text_columns: Sequence[str]) -> dict[str, str]:
    """Returns the metric key of each column that holds a metric, by the column's heading."""
    keys = {}
    for heading in filter(None, table.header):
        name = tidy(heading)
        table.column(name)  # raises an error if the column occurs twice
        if key := _metric_key(name):
            keys[name] = key
        elif name not in text_columns:
            match = "world" if name == "setting" else closest(name, [*text_columns, *METRICS])
            fix = f"Call it '{match}', or delete it." if match else "Delete it."
            raise UserError(
                f"{table.path}: the column '{heading}' would not be used. {fix} "
                f"The columns are {', '.join(text_columns)}, and metrics such as auc, hm or val_auc@3."
            )
    if not keys:
        raise UserError(f"{table.path} has no column of metrics. Name them as auc, hm, seen, unseen or val_auc@3.")
    if len(set(keys.values())) < len(keys):
        raise UserError(f"{table.path} has two columns for one metric. Keep one.")
    return keys


def _metric_key(heading: str) -> str | None:
    """Returns the metric key that a heading means, or None. It accepts spellings such as "Best HM" and "AUC (%)"."""
    key = re.sub(r"\s*\(?%\)?$", "", heading).replace(" ", "_")
    key = re.sub("best_(?=hm|seen|unseen)", "", key)
    key = key if key.startswith(("val_", "test_")) else f"test_{key}"
    return key if key in _KEYS or f"{key}@1" in _KEYS else None


def _percent(cell: str, place: str) -> float:
    if not re.fullmatch(r"\d+([.,]\d+)?\s*%?", cell) or (value := float(cell.rstrip("% ").replace(",", "."))) > 100:
        raise UserError(f"{place}: '{cell}' is not a percentage. Write a number from 0 to 100, or leave it empty.")
    return value
