"""`compare`: whether one row is really better than another."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from czsl_bench.errors import UserError, count, suggestion
from czsl_bench.evaluation.metrics import Thresholds, margin_warning
from czsl_bench.evaluation.statistics import ALPHA, FIGURES, POWER, Difference, difference
from czsl_bench.evaluation.summary import KS, Summary
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.reporting import marks
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.rows import Row, as_typed, differing, grouped, unlike_choices
from czsl_bench.reporting.selection import matching, the_one

METRICS = [f"{figure}{kind}@{k}" for kind in ("", "_filtered") for figure in FIGURES for k in KS]
_SAID_ELSEWHERE = ("failed", "missing", "margin_effect")


@dataclass(frozen=True)
class Comparison:
    first: Row
    second: Row
    metric: str
    result: Difference
    comparisons: int
    asked_size: float | None = None

    @property
    def size(self) -> float:
        """The true difference that `seeds_needed` is for."""
        return self.asked_size or abs(self.result.estimate)

    @property
    def seeds_needed(self) -> int | None:
        return self.result.outlook.seeds_needed(self.size) if self.result.outlook else None

    @property
    def better(self) -> Row | None:
        interval = self.result.interval
        return (
            None
            if interval is None or interval[0] <= 0 <= interval[1]
            else self.first
            if interval[0] > 0
            else self.second
        )

    @property
    def protocol_differences(self) -> list[str]:
        rows = (self.first, self.second)
        if any(row.run.marks.imported for row in rows):
            return ["unknown, as scores were imported"]
        return differing([row.run.conditions() for row in rows])

    @property
    def differences(self) -> dict[str, list[Any]]:
        """The two sides' values of each mark and setting that they do not share. Two methods share no `method.*`."""
        rows = self.first, self.second
        keys = unlike_choices(rows)
        sides = [marks.values([row]) | {key: row.settings.get(key) for key in keys} for row in rows]
        kinds: tuple[str, ...] = tuple(key for key in marks.MARKS if key not in _SAID_ELSEWHERE)
        if not (self.first.marks.imported or self.second.marks.imported):
            if self.first.marks.trained and self.second.marks.trained:
                kinds += ("train.", "processes")
            if self.first.run.method == self.second.run.method:
                kinds += ("method.",)
        return {key: [side.get(key) for side in sides] for key in differing(sides) if key.startswith(kinds)}

    def _difference_lines(self) -> Iterator[str]:
        for key, both in self.differences.items():
            if key not in marks.MARKS:
                yield f"{key}: " + " against ".join(
                    "the default" if value is None else as_typed(value) for value in both
                )
                continue
            for row in (self.first, self.second):
                for remark in marks.MARKS[key].remarks(row):
                    yield f"{self.label(row)}: {remark.meaning[0].lower()}{remark.meaning[1:]}"
        for row in (self.first, self.second):
            if row.namesakes > 1 and "rows_of_method" in self.differences:
                yield f"{self.label(row)}: one of {row.namesakes} rows of this method."

    def label(self, row: Row) -> str:
        return f"{row.name} {row.identity}" if self.first.name == self.second.name else row.name

    def verdict(self) -> str:
        if late := [self.label(row) for row in (self.first, self.second) if row.still_improving]:
            caveat = f"Still improving {marks.IMPROVING}, so more epochs may change this: {', '.join(late)}."
            return f"{self._finding()} {caveat}"
        return self._finding()

    def _finding(self) -> str:
        if self.result.interval is None:
            return "No verdict: one seed says nothing of how much seeds vary. Run at least two of each."
        if self.better is None:
            return "These runs cannot tell the two apart: the choice of seeds and test images could explain the gap."
        return f"{self.label(self.better)} is better, by more than the choice of seeds and test images would explain."

    def advice(self) -> str | None:
        outlook = self.result.outlook
        if outlook is None or not self.size:
            return None
        if (seeds := self.seeds_needed) is None:
            return (
                f"No number of seeds would settle a true difference of {self.size:.2f}: the test set is too small. "
                f"The least that it can settle is {outlook.settles():.2f}."
            )
        chance = f"{POWER:.0%} of the time"
        return f"{count(seeds, 'seed')} of each would settle a true difference of {self.size:.2f}, {chance}."

    def as_dict(self) -> dict[str, Any]:
        low, high = self.result.interval or (None, None)
        return {
            "dataset": self.first.run.dataset,
            "first": self.label(self.first),
            "second": self.label(self.second),
            "metric": f"test_{self.metric}",
            "difference": self.result.estimate,
            "low": low,
            "high": high,
            "seed_error": self.result.seed_error,
            "image_error": self.result.image_error,
            "comparisons": self.comparisons,
            "better": self.better and self.label(self.better),
            "protocol_differences": self.protocol_differences,
            "differences": self.differences,
            "verdict": self.verdict(),
            "size": self.size,
            "seeds_needed": self.seeds_needed,
            "smallest_size": self.result.outlook and self.result.outlook.settles(),
            "advice": self.advice(),
        }

    def lines(self) -> list[str]:
        result, run = self.result, self.first.run
        lines = [f"{run.dataset}, {run.settings.protocol.world} world, test {self.metric.upper()}"]
        for row in (self.first, self.second):
            unfinished = len(row.failed) + len(row.missing)
            seeds = count(len(row.records), "seed") + (f"; {unfinished} more failed or missing" if unfinished else "")
            lines.append(f"  {self.label(row)}: {row.seeds(f'test_{self.metric}').mean:.2f} ({seeds})")
            if row.margin_effect and not self.metric.startswith("auc_exact"):
                lines.append(f"    Warning: {margin_warning(row.margin_effect)}")
        lines.append(f"  Difference: {result.estimate:+.2f}")
        if result.interval:
            corrected = f", corrected for {self.comparisons} comparisons" if self.comparisons > 1 else ""
            lines[-1] += f", {1 - ALPHA:.0%} interval {result.interval[0]:+.2f} to {result.interval[1]:+.2f}{corrected}"
            lines.append(
                f"  Standard error: {result.seed_error:.2f} from seeds, {result.image_error:.2f} from test images"
            )
        if self.protocol_differences:
            lines.append(
                f"  The protocols differ ({', '.join(self.protocol_differences)}), so the method is not the only cause."
            )
        if unlike := list(self._difference_lines()):
            lines += ["  What differs:", *(f"    {line}" for line in unlike)]
        if self.first.shared_images:
            lines.append(f"  Val and test share {count(self.first.shared_images, 'image')} with train.")
        advice = self.advice() if self.asked_size or not self.better else None
        return [*lines, *(f"  {sentence}" for sentence in (self.verdict(), advice) if sentence)]


def _test_of(row: Row) -> tuple[str, str]:
    return row.run.content.split, row.run.settings.protocol.world


def _protocol_of(row: Row) -> str:
    return json.dumps(row.run.conditions(), sort_keys=True)


def _against_all(board: Leaderboard, first: str) -> list[tuple[Row, Row]]:
    """The rows of its protocol. Imported rows have no protocol, so they meet every row on their split and world."""
    mine, couples = matching(board, first), dict[frozenset[Row], tuple[Row, Row]]()
    for ranking in board.rankings:
        if own := [row for row in ranking.rows if row in mine]:
            one = the_one(own, first)
            for row in board.rows:
                meets = (
                    row in ranking.rows
                    or _protocol_of(row) == _protocol_of(one)
                    or (_test_of(row) == _test_of(one) and (row.marks.imported or one.marks.imported))
                )
                if meets and row.records and row is not one:
                    couples.setdefault(frozenset((one, row)), (one, row))
    return list(couples.values())


def _against_one(board: Leaderboard, first: str, second: str) -> list[tuple[Row, Row]]:
    """Within each protocol that has both. On a split and world that has no such protocol, one row each."""
    mine, theirs, couples = matching(board, first), matching(board, second), []
    for protocol, own in grouped(mine, _protocol_of).items():
        if rivals := [row for row in theirs if _protocol_of(row) == protocol]:
            couples.append((the_one(own, first), the_one(rivals, second)))
    done = {_test_of(row) for row, _ in couples}
    for test, own in grouped(mine, _test_of).items():
        rivals = [row for row in theirs if _test_of(row) == test]
        if rivals and test not in done and (not done or len(own) == len(rivals) == 1):
            couples.append((the_one(own, first), the_one(rivals, second)))
    return couples


def _couples(board: Leaderboard, first: str, second: str) -> list[tuple[Row, Row]]:
    couples = _against_all(board, first) if second == "all" else _against_one(board, first, second)
    if not couples or any(a is b for a, b in couples):
        raise UserError(
            f"'{first}' and '{second}' are not two rows on one split and in one world. See `czsl-bench table`."
        )
    return couples


def left_out(board: Leaderboard, first: str, seconds: Sequence[str], made: Sequence[Comparison]) -> list[str]:
    """The rows that were asked for, on the datasets of the first, and are in no comparison."""
    datasets = {row.run.dataset for row in matching(board, first)}
    compared = {row for each in made for row in (each.first, each.second)}
    asked = board.rows if "all" in seconds else [row for second in seconds for row in matching(board, second)]
    return [
        f"{row.name} {row.identity} on {ranking.dataset} "
        f"({'another split or protocol' if row.records else 'no finished seed'})"
        for ranking in board.rankings
        for row in ranking.rows
        if row in asked and row.run.dataset in datasets and row not in compared
    ]


def compare_rows(first: Row, second: Row, metric: str, comparisons: int, size: float | None = None) -> Comparison:
    rows, (figure, _, k) = (first, second), metric.partition("@")
    filtered, figure = figure.endswith("_filtered"), figure.removesuffix("_filtered")
    if lacking := next((row for row in rows if not row.seeds(f"test_{metric}").values), None):
        raise UserError(f"{lacking.name} has no {metric}. Choose another --metric.")
    tests = [[Summary.load(SeedFolder(row.folders[seed]).summary("test")) for seed in row.records] for row in rows]
    sides = [[Thresholds.of(test.judged(filtered), int(k)) for test in own] for own in tests]
    same_rows = all(record.details.same_rows for row in rows for record in row.records.values())
    result = difference(sides, [not row.marks.trained for row in rows], figure, comparisons, same_rows)
    return Comparison(first, second, metric, result, comparisons, size)


def compare(
    board: Leaderboard, first: str, seconds: Sequence[str], metrics: Sequence[str] = (), size: float | None = None
) -> list[Comparison]:
    for metric in metrics:
        if metric not in METRICS:
            raise UserError(f"Cannot compare by '{metric}'. {suggestion(metric, METRICS)}")
    couples = dict.fromkeys(couple for second in seconds for couple in _couples(board, first, second))
    asked = [
        (a, b, metric)
        for a, b in couples
        for metric in metrics or [a.run.auc_key if b.run.filtered else f"auc@{a.run.k}"]
    ]
    return [compare_rows(*each, len(asked), size) for each in asked]
