"""Delimited text as people and spreadsheets save it."""

import csv
import io
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.errors import UserError, size
from czsl_bench.files import read_text

MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000
_SEPARATORS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 50
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")  # as exports and pasted text leave them
_FORMULA = re.compile(r"'*\s*(?![-+]?\d*\.?\d+$)[-+=@]")


def tidy(name: str) -> str:
    """One spelling for a name, whatever its letter case, spacing and invisible marks."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).lower().split())


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula. Our reader takes it off again."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_limited(path: Path) -> str:
    if path.suffix.lower() in SPREADSHEETS:
        raise UserError(f"{path} is a spreadsheet ({path.suffix.lower()}), which is not read. Save it as 'CSV UTF-8'.")
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is {size(path.stat().st_size)}; the limit is {size(MAX_BYTES)}. Use fewer rows.")
    text = read_text(path)
    if text.count("\n") > MAX_ROWS + 1:
        raise UserError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Use fewer rows.")
    return text


@dataclass(frozen=True)
class CsvFile:
    path: Path
    header: list[str]  # as it was typed
    header_line: int
    rows: Iterator[tuple[int, list[str]]]  # line number and stripped cells, as many as the header has

    def column(self, name: str) -> int:
        """The place of a column that is read. If it is there twice, one of the two would be ignored."""
        names = [tidy(cell) for cell in self.header]
        if names.count(tidy(name)) > 1:
            raise UserError(f"{self.path}, line {self.header_line}: there are two '{name}' columns. Keep one.")
        return names.index(tidy(name))


def read_csv(
    path: Path, required: Sequence[str], names_a_row: Callable[[str], bool], may_be_empty: Sequence[str] = ()
) -> CsvFile:
    """Finds the header by the columns that it must have, which also tells the separator.

    `names_a_row` knows a cell of the first required column, such as an image's name. That tells rows from a title
    above the header, and from a note of several lines.
    """
    filled = [name for name in required if name not in may_be_empty]
    lines = io.StringIO(read_limited(path))
    above, header, separator = _find_header(path, lines, [tidy(name) for name in required])

    def holds_a_row(text: str) -> bool:
        cells = re.split(f"[\n{separator}]", text.replace('"', ""))
        return text.count(separator) >= len(filled) - 1 and any(names_a_row(cell.strip()) for cell in cells)

    table = CsvFile(path, header, len(above) + 1, iter(()))
    for number, line in enumerate(above, start=1):
        cells = _cells(line, separator) + [""] * len(header)
        if all(cells[table.column(name)] for name in filled) and names_a_row(cells[table.column(required[0])]):
            raise UserError(f"{path}, line {number}: a row stands above the header. Move it below.")
    records = _records(path, lines, table.header_line, separator, holds_a_row)
    return CsvFile(path, table.header, table.header_line, _rows(path, records, separator, table, filled))


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _find_header(path: Path, lines: Iterator[str], required: Sequence[str]) -> tuple[list[str], list[str], str]:
    """The lines above the header, its cells, and its separator."""
    above: list[str] = []
    nearest: list[str] = []
    nearest_line = 1
    for number, line in enumerate(itertools.islice(lines, _LINES_SEARCHED_FOR_HEADER), start=1):
        for separator in _SEPARATORS:
            header = _cells(line, separator)
            names = [tidy(cell) for cell in header]
            found = [name for name in required if name in names]
            if len(found) == len(required):
                if twice := [name for name in required if names.count(name) > 1]:
                    raise UserError(f"{path}, line {number}: there are two '{twice[0]}' columns. Keep one.")
                return above, header, separator
            if len(found) > len(nearest):
                nearest, nearest_line = found, number
        above.append(line)
    absent = ", ".join(f"'{name}'" for name in required if name not in nearest)
    cure = " `czsl-bench data split` makes the 'set' column." if absent == "'set'" else ""
    raise UserError(
        f"{path}, line {nearest_line}: there is no column {absent}. "
        f"It needs a header row with {', '.join(required)}.{cure}"
    )


def _records(
    path: Path, lines: Iterator[str], header_line: int, separator: str, holds_a_row: Callable[[str], bool]
) -> Iterator[tuple[int, list[str]]]:
    """Each record with its first line. Refuses a quote that would take the rows after it into its cell."""
    # The extra line is a record of its own unless a quote is open. The reader's strict mode would tell that too, but
    # it refuses a space after a closing quote.
    end = iter(["\n"])
    reader = csv.reader(itertools.chain(lines, end), delimiter=separator, skipinitialspace=True)
    cure = 'Close or remove the quote. A quote that is part of a cell is written "" within quotes.'
    line = header_line + 1
    try:
        for cells in reader:
            last = header_line + reader.line_num
            if last > line and not operator.length_hint(end):
                raise UserError(f"{path}, line {line}: a quote opens a cell, and nothing closes it. {cure}")
            if last > line and any("\n" in cell and holds_a_row(cell) for cell in cells):
                raise UserError(
                    f"{path}, line {line}: a quote opens a cell that takes in the rows up to line {last}. {cure}"
                )
            yield line, cells
            line = last + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for an open quote.") from None


def _rows(
    path: Path, records: Iterator[tuple[int, list[str]]], separator: str, table: CsvFile, filled: list[str]
) -> Iterator[tuple[int, list[str]]]:
    width, needed = len(table.header), [table.column(name) for name in filled]
    # One separator too many can push a label into an empty last column. That shows by itself only if it moves the set.
    may_shift = max(needed) < width - 1 and tidy(table.header[max(needed)]) != "set"
    wide: tuple[int, int] | None = None
    has_exact_rows = False
    for line, raw in records:
        cells = [_from_text(cell.strip()) for cell in raw]
        if not any(cells) or cells == table.header:  # files that were joined repeat the header
            continue
        has_exact_rows |= len(cells) == width
        if may_shift and len(cells) > width and cells[width - 1]:
            wide = wide or (line, len(cells))
        if fault := (line, len(cells)) if any(cells[width:]) else wide if has_exact_rows else None:
            raise UserError(
                f"{path}, line {fault[0]}: {fault[1]} cells under {width} columns. "
                f"Put quotes around any cell that holds {separator!r}."
            )
        cells = cells[:width] + [""] * (width - len(cells))
        for column in needed:
            if not cells[column]:
                name = table.header[column]
                partial = " Partial labels are not supported." if tidy(name) in ("attr", "obj") else ""
                raise UserError(f"{path}, line {line}: '{name}' is empty.{partial} Fill it in or remove the row.")
            if "\n" in cells[column] and separator in cells[column]:
                raise UserError(f"{path}, line {line}: a cell runs over several rows. Close its quote.")
        yield line, cells
