"""Converts a leaderboard to text in each output format."""

import io
import json
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from czsl_bench.reporting import terminal
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.layout.builder import Layout
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.markup.csv import as_csv
from czsl_bench.reporting.markup.latex import latex
from czsl_bench.reporting.markup.markdown import markdown
from czsl_bench.reporting.result_dicts import experiment_dicts
from czsl_bench.reporting.tables import Style, Table


def _data(board: Leaderboard, style: Style) -> list[dict[str, Any]]:
    if style.layout == "paper":
        return Layout(board, style).tables()[0].as_dicts()
    dicts = experiment_dicts(board, style.columns, Cards() if style.published else None, style.quotes)
    if style.mean_rank:
        lines = [line for table in Layout(board, style).tables() for line in table.lines]
        ranks = {line.results[0].identity: line.cells[-1].value for line in lines if line.results}
        for entry in dicts:
            if "id" in entry:  # published results have no id
                entry["mean_rank"] = ranks[entry["id"]]
    return dicts


def render(board: Leaderboard, kind: str, style: Style) -> str:
    """Returns the leaderboard in the format `kind`: terminal, markdown, latex, csv, json or html."""
    if kind == "json":
        return json.dumps(_data(board, style), indent=1) + "\n"
    if kind == "csv":
        return as_csv(_data(board, style))
    if kind == "html":
        from czsl_bench.reporting.report.page import html  # matplotlib is slow to import

        return html(board, style)
    return render_tables(Layout(board, style).tables(), kind)


def render_tables(tables: Sequence[Table], kind: str) -> str:
    """Returns tables that are already built in the format `kind`, which may be any format but html."""
    if kind in ("json", "csv"):
        dicts = [{"dataset": table.title, **line} for table in tables for line in table.as_dicts()]
        return as_csv(dicts) if kind == "csv" else json.dumps(dicts, indent=1) + "\n"
    if kind == "terminal":
        buffer = io.StringIO()
        terminal.show(tables, Console(file=buffer, width=terminal.WIDTH, force_terminal=False))
        return "".join(line.rstrip() + "\n" for line in buffer.getvalue().splitlines())
    return {"markdown": markdown, "latex": latex}[kind](tables)
