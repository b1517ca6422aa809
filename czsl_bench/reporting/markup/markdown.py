"""Writes tables as GitHub Markdown."""

import re
from collections.abc import Iterable, Sequence

from czsl_bench.reporting.tables import Cell, Table


def _text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~$&#])", r"\\\1", text).replace("://", "\\://")


def _cell(cell: Cell) -> str:
    text = _text(cell.with_std())
    if cell.bold:
        return f"**{text}**"
    return f"<ins>{text}</ins>" if cell.underlined else text


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown(tables: Sequence[Table]) -> str:
    """Returns the tables as Markdown, each with its title, protocol and notes."""
    parts = []
    for table in tables:
        rows = [
            _row([table.corner, *(_text(f"{heading.group} {heading.name}".strip()) for heading in table.headings)]),
            "|:--|" + "".join(":--|" if heading.is_text else "--:|" for heading in table.headings),
        ]
        for block in table.blocks:
            if block.label:
                rows.append(_row([f"*{_text(block.label)}*", *[""] * len(table.headings)]))
            rows += [_row([_text(line.label), *map(_cell, line.cells)]) for line in block.lines]
        notes = "\n".join(f"- {_text(note)}" for note in table.notes)
        parts += [f"### {_text(table.title)}", _text(table.protocol), "\n".join(rows)]
        parts += [notes] if notes else []
    return "\n\n".join(parts) + "\n"
