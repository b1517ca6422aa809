"""Finds the rows of a leaderboard that a user means."""

from pathlib import Path

from czsl_bench.errors import UserError, suggestion
from czsl_bench.records.selection import at_path, called
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.rows import Row, methods_and_variants


def matching(board: Leaderboard, wanted: str) -> list[Row]:
    """Rows with at least one finished seed."""
    rows = [row for row in board.rows if row.records]
    found = called(rows, wanted)
    if not found and wanted and (path := Path(wanted).expanduser().absolute()).exists():
        there, seed = at_path(path)
        if seed is not None:
            raise UserError(f"{wanted} is one seed, and whole rows are compared. Give the row's folder or its id.")
        found = [row for row in rows if row.identity in {other.identity for other in there}]
    if not found:
        raise UserError(f"There is no finished run of '{wanted}'. {suggestion(wanted, methods_and_variants(rows))}")
    return found


def the_one(rows: list[Row], wanted: str) -> Row:
    if len(rows) > 1:
        options = "\n".join(
            f"  {row.identity}  {row.name} on {row.run.dataset}, {row.run.settings.protocol.world} world"
            for row in rows
        )
        raise UserError(f"'{wanted}' fits several rows. Give --dataset, or one of these ids in its place:\n{options}")
    return rows[0]
