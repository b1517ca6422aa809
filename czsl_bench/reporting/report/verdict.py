"""Who won a ranking, and whether the lead is beyond noise."""

from collections.abc import Mapping

from czsl_bench.errors import UserError, some
from czsl_bench.evaluation.statistics import ALPHA, tied_with_best, welch_p
from czsl_bench.reporting.comparison import compare_rows
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.rows import Row


def verdict(ranking: Ranking, names: Mapping[Row, str]) -> tuple[str, str]:
    """The finding in a sentence, and how far it can be trusted."""
    rows = [row for row in ranking.best_first() if row.records]
    if not rows:
        return "No seed has finished.", ""
    seeds, column = [row.seeds(ranking.headline) for row in rows], ranking.auc_name("test")
    if len(rows) == 1:
        return f"{names[rows[0]]} has a {column} of {seeds[0].mean:.1f}.", "There is no other row to rank it against."
    places = 1 if seeds[0].mean - seeds[1].mean >= 0.1 else 2
    best, second = (f"{own.mean:.{places}f}" for own in seeds[:2])
    finding = f"{names[rows[0]]} has the best {column}: {best}, against {second} for {names[rows[1]]}."
    if tied := [names[row] for row, tie in zip(rows[1:], tied_with_best(seeds)[1:], strict=True) if tie]:
        return finding, f"The lead is within noise: the seeds cannot tell it from {some(tied)}."
    untested = [names[row] for row, own in zip(rows[1:], seeds[1:], strict=True) if welch_p(seeds[0], own) is None]
    if names[rows[1]] in untested:
        return finding, "Whether the lead is beyond noise is unknown: one seed says nothing of how much seeds vary."
    caveat = f" It is untested against {some(untested)}, which had one seed." if untested else ""
    return finding, _over_images(rows, ranking.run.auc_key) + caveat


def _over_images(rows: list[Row], metric: str) -> str:
    """For a lead that the table does not show as a tie."""
    try:
        comparison = compare_rows(rows[0], rows[1], metric, comparisons=len(rows) - 1)
    except UserError:
        return (
            "The lead is larger than the seeds' spread. The noise of the test images is unknown, "
            "as the runs' score summaries are not beside their records."
        )
    assert comparison.result.interval
    interval = "{:.0%} interval {:+.1f} to {:+.1f}".format(1 - ALPHA, *comparison.result.interval)
    if comparison.better:
        return f"The lead is beyond the noise of both the seeds and the test images ({interval})."
    return f"The lead is within noise: other seeds and test images could undo it ({interval})."
