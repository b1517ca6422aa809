"""Prints tables in a terminal, which may be as narrow as 80 columns."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from czsl_bench.reporting.tables import Cell, Heading, Table

WIDTH = 80
_MIN_NAME_WIDTH = 12
_USUAL_NAME_WIDTH = 22
_MAX_COLUMN_WIDTH = 28
# Output that is not a terminal cannot be bold or underlined, so a sign marks those cells.
_PLAIN_NOTES = {"Bold marks ": "* marks ", "Underlining marks ": "_ marks "}


def _cell(cell: Cell, plain: bool) -> Text:
    sign = ""
    style = "dim" if cell.muted else ""
    if cell.bold:
        sign, style = "*", "bold"
    elif cell.underlined:
        sign, style = "_", "underline"
    return Text((sign if plain else "") + cell.with_std("±"), style)


def _heading(heading: Heading) -> str:
    """Returns a column's heading. A long name takes two lines, so that its column stays narrow."""
    name = heading.name.replace("Filtered ", "Filtered\n").replace(" at val bias", " at\nval bias")
    return f"{heading.group}\n{name}"


def _show(table: Table, console: Console, width: int) -> None:
    plain = not console.is_terminal
    cells = [[[_cell(cell, plain) for cell in line.cells] for line in block.lines] for block in table.blocks]
    headings = [Text(_heading(heading)) for heading in table.headings]
    columns = zip(headings, *(line for block in cells for line in block), strict=True)
    # Without explicit widths, rich would measure every cell again.
    widths = [
        min(max(*(part.cell_len for part in heading.split()), *(cell.cell_len for cell in own)), _MAX_COLUMN_WIDTH)
        for heading, *own in columns
    ]
    longest_name = max(len(table.corner), *(Text(line.label).cell_len for line in table.lines))
    if longest_name + sum(each + 2 for each in widths) <= width:  # a second space before each number, if it fits
        widths = [each + (0 if heading.is_text else 1) for each, heading in zip(widths, table.headings, strict=True)]
    room = width - sum(each + 1 for each in widths)
    if room < min(longest_name, _MIN_NAME_WIDTH):  # the columns continue in a second table anyway
        room = max(_USUAL_NAME_WIDTH, width // 4)
    name_width = min(longest_name, room)
    for band in table.bands([each + 1 for each in widths], width - name_width):
        console.print()
        for number, (block, lines) in enumerate(zip(table.blocks, cells, strict=True)):
            grids = [
                RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=0, show_header=top) for top in (True, False)
            ]
            for grid in grids:
                grid.add_column(table.corner, width=name_width, overflow="fold")
                for at in band:
                    left = table.headings[at].is_text
                    grid.add_column(
                        headings[at], justify="left" if left else "right", width=widths[at], overflow="fold"
                    )
            head = grids[0]
            body = grids[1] if block.label else head  # a block's label is printed between the two
            for line, own in zip(block.lines, lines, strict=True):
                body.add_row(Text(line.label), *(own[at] for at in band))
            if number == 0:
                console.print(head, width=width)
            if block.label and any(line.cells[at].value is not None for line in block.lines for at in band):
                console.print(Text(f"\n{block.label}" if number else block.label, "italic"), body, width=width)
    console.print()
    for note in table.notes:
        for word, sign in _PLAIN_NOTES.items() if plain else ():
            if note.startswith(word):
                note = sign + note.removeprefix(word)
        console.print(Text(note, "dim"), width=width)


def show(tables: Sequence[Table], console: Console) -> None:
    """Prints each table with its title, protocol and notes."""
    width = max(min(console.width, 2 * WIDTH), 3 * WIDTH // 4)
    for number, table in enumerate(tables):
        console.print(Text.assemble("\n" if number else "", (table.title, "bold"), f": {table.protocol}"), width=width)
        _show(table, console, width)
