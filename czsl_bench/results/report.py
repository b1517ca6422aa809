"""The HTML report: one file that loads nothing."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from czsl_bench.results import plots
from czsl_bench.results.leaderboard import Leaderboard
from czsl_bench.results.sheets import Sheet

_PLOTS = {
    "Each seed as a dot": plots.seed_dots,
    "Seen-unseen curves": plots.seen_unseen,
    "Learning curves": plots.learning,
}


def html(board: Leaderboard, sheets: Sequence[Sheet]) -> str:
    sections = [
        {
            "sheet": sheet,
            "k": ranking.run.k,
            "plots": {name: base64.b64encode(plots.svg(draw, ranking)).decode() for name, draw in _PLOTS.items()},
            "worst": [(row.name, *min(row.records.items())) for row in ranking.rows if row.records],
        }
        for ranking, sheet in zip(board.rankings, sheets, strict=True)
    ]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("report.html.jinja").render(sections=sections, unread=len(board.problems)) + "\n"
