"""The data classes of a table, which all output formats share, and the options that shape a table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from czsl_bench.data.split import GROUPS
from czsl_bench.records.result_set import ResultSet
from czsl_bench.reporting import marks
from czsl_bench.reporting.columns import Purpose
from czsl_bench.reporting.quotes import Quote


@dataclass(frozen=True)
class Style:
    """The user's options for a table."""

    layout: str = "ranking"  # or "paper"
    columns: Sequence[str] = ()
    published: bool = False
    std: bool = True
    highlight: str = "ties"  # or "top2" or "none"
    mean_rank: bool = False
    average: bool = False
    quotes: Sequence[Quote] = ()
    quote_heading: str = ""  # one heading for all quoted rows; their sources then go into the notes
    labels: Mapping[str, str] = field(default_factory=dict)  # column headings, by key or by the end of a key
    purpose: Purpose = "ranking"  # selects the default columns of the ranking layout


@dataclass(frozen=True)
class Heading:
    """The heading of one column. Neighbouring columns may share a `group` heading above it."""

    key: str  # the column's key in JSON and CSV
    name: str
    group: str = ""
    is_text: bool = False


@dataclass(frozen=True)
class Cell:
    """One cell of a table: its printed text, its unrounded value and its highlighting."""

    text: str = "-"
    value: Any = None
    std: float | None = None
    bold: bool = False
    underlined: bool = False
    muted: bool = False  # a test result of an experiment that val did not choose

    def with_std(self, between: str = " ± ") -> str:
        """Returns the text, followed by the standard deviation if there is one."""
        return self.text if self.std is None else f"{self.text}{between}{self.std:.1f}"


@dataclass(frozen=True)
class Line:
    """One row of a table."""

    method: str
    name: str
    marks: str
    cells: list[Cell]
    results: Sequence[ResultSet] = ()  # empty for a quoted or published row

    @property
    def label(self) -> str:
        """The row's name, followed by the signs of its marks."""
        return f"{self.name} {self.marks}".rstrip()


@dataclass(frozen=True)
class Block:
    """A group of rows that share a protocol. Rows are ranked only within their block."""

    label: str  # empty if this is the table's only block of measured results
    protocol: str
    lines: list[Line]


@dataclass(frozen=True)
class Table:
    """A complete table, ready to be written in any format."""

    title: str
    protocol: str
    headings: list[Heading]
    blocks: list[Block]
    notes: list[str]
    corner: str = "Method"  # the heading of the first column
    glossary: Mapping[str, str] = field(default_factory=dict)  # explains the columns and signs in the HTML report
    explanations: Sequence[str] = ()  # the notes that are not warnings, which a paper may leave out

    @property
    def lines(self) -> list[Line]:
        return [line for block in self.blocks for line in block.lines]

    def columns_with_std(self) -> set[int]:
        """Returns the indices of the columns in which some cell has a standard deviation."""
        return {at for line in self.lines for at, cell in enumerate(line.cells) if cell.std is not None}

    def groups(self, columns: Sequence[int] | None = None) -> list[tuple[str, list[int]]]:
        """Returns each group heading, with the indices of the neighbouring columns under it."""
        runs = groupby(range(len(self.headings)) if columns is None else columns, lambda at: self.headings[at].group)
        return [(group, list(members)) for group, members in runs]

    def bands(self, widths: Sequence[float], room: float) -> Iterator[list[int]]:
        """Splits the columns into bands that each fit into `room`, and yields each band's column indices.

        The bands are printed below each other, so that no column is cut off. A group stays together if it fits.
        """
        band: list[int] = []
        for _, members in self.groups():
            group_fits = sum(widths[at] for at in members) <= room
            for part in [members] if group_fits else [[at] for at in members]:
                if band and sum(widths[at] for at in (*band, *part)) > room:
                    yield band
                    band = []
                band += part
        yield band

    def as_dicts(self) -> list[dict[str, Any]]:
        """Returns one dictionary for each row, for JSON and CSV."""
        dicts = []
        for block in self.blocks:
            for line in block.lines:
                entry: dict[str, Any] = {
                    "block": block.label,
                    "method": line.method,
                    "name": line.name,
                    "marks": line.marks,
                }
                for heading, cell in zip(self.headings, line.cells, strict=True):
                    entry[heading.key] = cell.value
                    is_metric = "@" in heading.key.rpartition("/")[2] or heading.key.endswith(GROUPS)
                    if is_metric:
                        entry[f"{heading.key}_std"] = cell.std
                facts = marks.values(line.results) if line.results else {}
                dicts.append({**entry, **facts, "protocol": block.protocol})
        return dicts
