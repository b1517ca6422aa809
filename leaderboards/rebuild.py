"""Verifies every pack in leaderboards/submissions, and writes their tables into that folder's README.md."""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from czsl_bench.cli import options
from czsl_bench.config.precedence import UserSettings
from czsl_bench.errors import UserError, printable
from czsl_bench.files import read_text, write_atomically
from czsl_bench.records import pack_files
from czsl_bench.records.scanning import scan, unequal_copies
from czsl_bench.reporting.layout.builder import Layout
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.render import render_tables
from czsl_bench.reporting.tables import Cell, Heading, Style, Table
from czsl_bench.verification.outcomes import LEVELS
from czsl_bench.verification.verifying import verify

INTRODUCTION = """\
# Submissions

`python leaderboards/rebuild.py` writes this page from the packs in this folder.
[Submit a result](../README.md#submit-a-result) says how to add one. No level shows how the weights were trained.

| Verified | Meaning |
|---|---|
"""
# This file holds the level that each experiment has reached with --data, by the pack's digest and the experiment's id.
# Only maintainers commit it.
EARLIER_LEVELS = "verified.json"
RANKS = {level: rank for rank, level in enumerate(LEVELS)}


def verified_levels(pack: Path, data: tuple[str, ...], trust_source: bool) -> dict[str, str]:
    """Returns the level of each experiment, by its id. Raises UserError if the pack fails."""
    paths = UserSettings.load().paths
    verdict = verify(str(pack), paths, None, data, options.accepts_source(trust_source), all_data_is_claimed=False)
    if failed := [check for check in verdict.all_checks if check.status == "failed"]:
        raise UserError(" ".join(check.detail for check in failed))
    return {experiment.identity: experiment.level for experiment in verdict.experiments}


def with_levels(table: Table, levels: dict[str, str]) -> Table:
    """Returns the table with one more column, which shows each experiment's level of verification."""
    blocks = []
    for block in table.blocks:
        lines = []
        for line in block.lines:
            level = levels[line.results[0].run.identity()]
            lines.append(replace(line, cells=[*line.cells, Cell(level, level)]))
        blocks.append(replace(block, lines=lines))
    return replace(table, headings=[*table.headings, Heading("verified", "Verified", is_text=True)], blocks=blocks)


def page(folders: list[Path], levels: dict[str, str]) -> str:
    """Returns the text of README.md for the unpacked packs in `folders`."""
    legend = "".join(f"| {level} | {meaning} |\n" for level, meaning in LEVELS.items() if level != "failed")
    if not folders:
        return f"{INTRODUCTION}{legend}\nThere are no submissions yet.\n"
    if problems := list(unequal_copies(scan(*folders).results())):
        raise click.ClickException(printable(problems[0]))
    with tempfile.TemporaryDirectory() as no_runs:
        board = Leaderboard.read(Path(no_runs), opened_packs=folders)
    tables = [with_levels(table, levels) for table in Layout(board, Style()).tables()]
    return f"{INTRODUCTION}{legend}\n{render_tables(tables, 'markdown')}"


@click.command(help=__doc__)
@click.option(
    "--folder", type=click.Path(file_okay=False, path_type=Path), default=Path(__file__).parent / "submissions"
)
@click.option("--data", multiple=True, metavar="D", help="Also check the packs on this dataset; repeatable.")
@options.trust_source
@click.option("--check", is_flag=True, help="Write nothing, and fail if the page is not current.")
def main(folder: Path, data: tuple[str, ...], trust_source: bool, check: bool) -> None:
    earlier = json.loads(read_text(folder / EARLIER_LEVELS)) if (folder / EARLIER_LEVELS).exists() else {}
    by_content: dict[Path, dict[str, str]] = {}
    has_failed = False
    for pack in sorted(path for path in folder.glob("*") if path.suffix.lower() == ".zip"):
        try:
            levels = verified_levels(pack, data, trust_source)
        except UserError as error:
            click.echo(printable(f"{pack.name}: FAILED. {error}"))
            has_failed = True
            continue
        unpacked = pack_files.unpacked(pack)  # it is named by the pack's digest
        reached = earlier.get(unpacked.name, {})
        by_content[unpacked] = {
            key: max(level, reached.get(key, level), key=RANKS.__getitem__) for key, level in levels.items()
        }
        click.echo(printable(f"{pack.name}: passed"))
    if has_failed:
        sys.exit(1)

    lowest: dict[str, str] = {}  # two packs may each hold seeds of one experiment
    for levels in by_content.values():
        lowest |= {key: min(level, lowest.get(key, level), key=RANKS.__getitem__) for key, level in levels.items()}
    text = page(list(by_content), lowest)
    readme = folder / "README.md"
    if check:
        if not readme.exists() or read_text(readme) != text:
            raise click.ClickException(f"{readme} is not current. Run this script without --check.")
        return
    write_atomically(readme, text)
    if data:
        named = {unpacked.name: levels for unpacked, levels in by_content.items()}
        write_atomically(folder / EARLIER_LEVELS, json.dumps(named, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
