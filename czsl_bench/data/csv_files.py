"""Reads CSV files in the many forms in which people and spreadsheets save them."""

import csv
import io
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.errors import UserError, format_size
from czsl_bench.files import read_text

MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000
_SEPARATORS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 50
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")  # common in exported and pasted text
_FORMULA = re.compile(r"'*\s*(?![-+]?\d*\.?\d+$)[-+=@]")


def tidy(name: str) -> str:
    """Returns a name in lower case, with single spaces and without invisible characters."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).lower().split())


def as_text(cell: str) -> str:
    """Returns a cell with a leading apostrophe if a spreadsheet would run it as a formula. `read_csv` undoes this."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_limited(path: Path) -> str:
    """Returns a file's text. Raises UserError if it is a spreadsheet or is over the size limits."""
    if path.suffix.lower() in SPREADSHEETS:
        raise UserError(
            f"{path} is a spreadsheet ({path.suffix.lower()}), which czsl-bench cannot read. Save it as 'CSV UTF-8'."
        )
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UserError(
            f"{path} is {format_size(path.stat().st_size)}; the limit is {format_size(MAX_BYTES)}. Use fewer rows."
        )
    text = read_text(path)
    if text.count("\n") > MAX_ROWS + 1:
        raise UserError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Use fewer rows.")
    return text


@dataclass(frozen=True)
class CsvFile:
    """A CSV file whose header has been found. Its rows can be iterated once."""

    path: Path
    header: list[str]  # as it was typed
    header_line: int
    rows: Iterator[tuple[int, list[str]]]  # line number and stripped cells, as many as the header has

    def column(self, name: str) -> int:
        """Returns the index of a column. Raises UserError if two columns have this name."""
        names = [tidy(cell) for cell in self.header]
        if names.count(tidy(name)) > 1:
            raise UserError(f"{self.path}, line {self.header_line}: there are two '{name}' columns. Keep one.")
        return names.index(tidy(name))


def read_csv(
    path: Path, required: Sequence[str], is_row_key: Callable[[str], bool], may_be_empty: Sequence[str] = ()
) -> CsvFile:
    """Opens a CSV file. The `required` columns identify the header line and the separator.

    `is_row_key` says whether a cell could be a value of the first required column, such as an image's name. This
    distinguishes data rows from a title above the header, and from a note of several lines.
    """
    filled = [name for name in required if name not in may_be_empty]
    lines = io.StringIO(read_limited(path))
    above, header, separator = _find_header(path, lines, [tidy(name) for name in required])

    def contains_data_row(text: str) -> bool:
        cells = re.split(f"[\n{separator}]", text.replace('"', ""))
        return text.count(separator) >= len(filled) - 1 and any(is_row_key(cell.strip()) for cell in cells)

    table = CsvFile(path, header, len(above) + 1, iter(()))
    for number, line in enumerate(above, start=1):
        cells = _cells(line, separator) + [""] * len(header)
        if all(cells[table.column(name)] for name in filled) and is_row_key(cells[table.column(required[0])]):
            raise UserError(f"{path}, line {number}: this row is above the header. Move it below the header.")
    records = _records(path, lines, table.header_line, separator, contains_data_row)
    return CsvFile(path, table.header, table.header_line, _rows(path, records, separator, table, filled))


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _find_header(path: Path, lines: Iterator[str], required: Sequence[str]) -> tuple[list[str], list[str], str]:
    """Returns the lines above the header, the header's cells, and the separator."""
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
                nearest = found
                nearest_line = number
        above.append(line)
    absent = ", ".join(f"'{name}'" for name in required if name not in nearest)
    fix = " `czsl-bench data split` makes the 'set' column." if absent == "'set'" else ""
    raise UserError(
        f"{path}, line {nearest_line}: there is no column {absent}. "
        f"The file needs a header row with {', '.join(required)}.{fix}"
    )


def _records(
    path: Path, lines: Iterator[str], header_line: int, separator: str, contains_data_row: Callable[[str], bool]
) -> Iterator[tuple[int, list[str]]]:
    """Yields each record with the number of its first line. Raises UserError if an open quote hides later rows."""
    # The extra line becomes a record of its own unless a quote is still open. The csv module's strict mode would also
    # detect an open quote, but it rejects a space after a closing quote.
    end = iter(["\n"])
    reader = csv.reader(itertools.chain(lines, end), delimiter=separator, skipinitialspace=True)
    fix = 'Close or remove the quote. A quote that is part of a cell is written "" within quotes.'
    line = header_line + 1
    try:
        for cells in reader:
            last = header_line + reader.line_num
            if last > line and not operator.length_hint(end):
                raise UserError(f"{path}, line {line}: a quote opens a cell, and nothing closes it. {fix}")
            if last > line and any("\n" in cell and contains_data_row(cell) for cell in cells):
                raise UserError(
                    f"{path}, line {line}: a quote opens a cell that includes the rows up to line {last}. {fix}"
                )
            yield line, cells
            line = last + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for an open quote.") from None


def _rows(
    path: Path, records: Iterator[tuple[int, list[str]]], separator: str, table: CsvFile, filled: list[str]
) -> Iterator[tuple[int, list[str]]]:
    width = len(table.header)
    needed = [table.column(name) for name in filled]
    # An extra separator can push a label into an empty last column. We would notice that only if it moved the `set`
    # cell, so in other files a row with too many cells is an error even if its extra cells are empty.
    may_shift = max(needed) < width - 1 and tidy(table.header[max(needed)]) != "set"
    first_wide_row: tuple[int, int] | None = None  # its line and its number of cells
    has_exact_rows = False
    for line, raw in records:
        cells = [_from_text(cell.strip()) for cell in raw]
        if not any(cells) or cells == table.header:  # files that were joined repeat the header
            continue
        has_exact_rows |= len(cells) == width
        if may_shift and len(cells) > width and cells[width - 1]:
            first_wide_row = first_wide_row or (line, len(cells))
        fault = first_wide_row if has_exact_rows else None
        if any(cells[width:]):
            fault = (line, len(cells))
        if fault:
            raise UserError(
                f"{path}, line {fault[0]}: the row has {fault[1]} cells, but the header has {width} columns. "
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
