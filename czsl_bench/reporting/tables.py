"""A table as cells, marks and notes, which every format draws from, and the options that shape it."""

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
    layout: str = "ranking"  # or "paper"
    columns: Sequence[str] = ()
    published: bool = False
    std: bool = True
    highlight: str = "ties"  # or "top2" or "none"
    mean_rank: bool = False
    average: bool = False
    quotes: Sequence[Quote] = ()
    quote_heading: str = ""  # one for all quoted rows, whose sources then go into the notes
    labels: Mapping[str, str] = field(default_factory=dict)  # for columns, by their keys or the ends of those
    purpose: Purpose = "ranking"  # it chooses the usual columns of the ranking layout


@dataclass(frozen=True)
class Heading:
    key: str  # in JSON and CSV
    name: str
    group: str = ""
    is_text: bool = False


@dataclass(frozen=True)
class Cell:
    text: str = "-"
    value: Any = None
    std: float | None = None
    bold: bool = False
    underlined: bool = False
    muted: bool = False  # a test result of an experiment that val did not choose

    def with_std(self, between: str = " ± ") -> str:
        return self.text if self.std is None else f"{self.text}{between}{self.std:.1f}"


@dataclass(frozen=True)
class Line:
    method: str
    name: str
    marks: str
    cells: list[Cell]
    results: Sequence[ResultSet] = ()  # none for a quoted or published row

    @property
    def label(self) -> str:
        return f"{self.name} {self.marks}".rstrip()


@dataclass(frozen=True)
class Block:
    """Lines are ranked only within their block."""

    label: str  # empty for a table's only block of our own runs
    protocol: str
    lines: list[Line]


@dataclass(frozen=True)
class Table:
    title: str
    protocol: str
    headings: list[Heading]
    blocks: list[Block]
    notes: list[str]
    corner: str = "Method"  # the heading of the lines' names
    glossary: Mapping[str, str] = field(default_factory=dict)  # its columns and signs, for the report
    explanations: Sequence[str] = ()  # those of its notes that warn of nothing, which a paper may leave out

    @property
    def lines(self) -> list[Line]:
        return [line for block in self.blocks for line in block.lines]

    def columns_with_std(self) -> set[int]:
        return {at for line in self.lines for at, cell in enumerate(line.cells) if cell.std is not None}

    def groups(self, columns: Sequence[int] | None = None) -> list[tuple[str, list[int]]]:
        """Neighbouring columns under one group heading."""
        runs = groupby(range(len(self.headings)) if columns is None else columns, lambda at: self.headings[at].group)
        return [(group, list(members)) for group, members in runs]

    def bands(self, widths: Sequence[float], room: float) -> Iterator[list[int]]:
        """Columns that do not fit go on in another table below, so that none is cut. A group stays whole if it can."""
        band: list[int] = []
        for _, members in self.groups():
            for part in [members] if sum(widths[at] for at in members) <= room else [[at] for at in members]:
                if band and sum(widths[at] for at in (*band, *part)) > room:
                    yield band
                    band = []
                band += part
        yield band

    def as_dicts(self) -> list[dict[str, Any]]:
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
                    entry |= (
                        {f"{heading.key}_std": cell.std}
                        if "@" in heading.key.rpartition("/")[2] or heading.key.endswith(GROUPS)
                        else {}
                    )
                facts = marks.values(line.results) if line.results else {}
                dicts.append({**entry, **facts, "protocol": block.protocol})
        return dicts
