"""Writes rows as CSV. Text is escaped, so that a spreadsheet does not run it as a formula."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from czsl_bench.data.csv_files import as_text
from czsl_bench.errors import printable


def _cell(value: Any) -> Any:
    value = " ".join(map(str, value)) if isinstance(value, list) else value
    return as_text(printable(value)) if isinstance(value, str) else value


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns the rows as CSV text, with a column for every key that any row has."""
    buffer = io.StringIO()
    keys = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_cell, keys))
    for row in rows:
        writer.writerow(_cell(row.get(key)) for key in keys)
    return buffer.getvalue()
