"""The `compare` command: tests whether one experiment is better than another by more than noise."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from czsl_bench.errors import UserError, pluralize, suggestion
from czsl_bench.evaluation.metrics import METRICS, Thresholds
from czsl_bench.evaluation.statistics import ALPHA, POWER, Difference, difference
from czsl_bench.evaluation.summary import KS, Summary
from czsl_bench.records.conditions import as_typed, differing
from czsl_bench.records.consistency import require_consistent
from czsl_bench.records.headline import Headline
from czsl_bench.records.result_set import ResultSet, differences, grouped
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.reporting import marks
from czsl_bench.reporting.columns import Column
from czsl_bench.reporting.compare_arguments import finished_matching, select_one
from czsl_bench.reporting.leaderboard import Leaderboard

Couple = tuple[ResultSet, ResultSet]
_COMPARABLE = [
    Headline(filtered, k).key(metric.name)
    for filtered in (False, True)
    for metric in METRICS.values()
    for k in KS
    if metric.of_thresholds
]
# These marks are printed on lines of their own, so they are not listed as differences.
_COUNTED = ("failed", "missing")
_WARNINGS = ("margin_effect", "outdated", "shared_images", "unseen_in_training")


@dataclass(frozen=True)
class Comparison:
    """The difference between two experiments in one test metric, with its confidence interval."""

    first: ResultSet
    second: ResultSet
    names: tuple[str, str]
    metric: str
    result: Difference
    comparisons: int  # how many comparisons the interval is corrected for
    asked_size: float | None = None  # the true difference that the user wants to be able to detect

    @property
    def sides(self) -> Couple:
        return self.first, self.second

    @property
    def size(self) -> float:
        """The true difference for which `seeds_needed` is computed."""
        return self.asked_size or abs(self.result.estimate)

    @property
    def seeds_needed(self) -> int | None:
        """How many seeds of each experiment would detect a true difference of `size`, or None if no number would."""
        return self.result.outlook.seeds_needed(self.size) if self.result.outlook else None

    @property
    def better(self) -> ResultSet | None:
        """The better experiment, or None if the confidence interval is unknown or includes zero."""
        interval = self.result.interval
        if interval is None or interval[0] <= 0 <= interval[1]:
            return None
        return self.first if interval[0] > 0 else self.second

    @property
    def protocol_differences(self) -> list[str]:
        """The protocol settings in which the two experiments differ."""
        if any(side.marks.imported for side in self.sides):
            return ["unknown, as scores were imported"]
        return differing([side.protocol for side in self.sides])

    @property
    def _differing_conditions(self) -> list[str]:
        """The conditions that differ.

        Two different methods share no `method.*` settings and no code, so those are skipped.
        """
        if any(side.marks.imported for side in self.sides):
            return []
        keys = [key for key in differences(self.sides) if key not in marks.MARKS and key not in ("reads", "parent")]
        if self.first.method != self.second.method:
            keys = [key for key in keys if key.startswith(("protocol.", "train.", "processes"))]
        if not (self.first.marks.trained and self.second.marks.trained):
            keys = [key for key in keys if not key.startswith(("train.", "processes"))]
        return keys

    @property
    def differences(self) -> dict[str, list[Any]]:
        """Both experiments' values of each mark and each condition in which they differ."""
        values = [marks.values([side]) for side in self.sides]
        differing_keys = [key for key in differing(values) if key not in (*_COUNTED, "margin_effect")]
        found = {key: [own[key] for own in values] for key in differing_keys}
        for key in self._differing_conditions:
            conditions = [side.conditions.get(key) for side in self.sides]
            found[key] = json.loads(json.dumps(conditions, default=str))
        return found

    def _difference_lines(self) -> Iterator[str]:
        for key, both in self.differences.items():
            if key not in marks.MARKS:
                first, second = ("the default" if value is None else as_typed(value) for value in both)
                yield f"{key}: {first} against {second}"
            elif key not in _WARNINGS:
                for side in self.sides:
                    if remark := marks.MARKS[key].remark(side):
                        yield f"{self.label(side)} {remark}."

    def label(self, side: ResultSet) -> str:
        """Returns an experiment's name, followed by its id if both experiments have the same name."""
        name = self.names[self.sides.index(side)]
        return f"{name} {side.identity}" if self.names[0] == self.names[1] else name

    def verdict(self) -> str:
        """Returns the conclusion in words, with any reasons to doubt it."""
        sentences = [self._finding()]
        if self.first.method != self.second.method:
            sentences += [
                f"{self.label(side)} {remark}." for side in self.sides if (remark := marks.val_rank_remark(side))
            ]
        if late := [self.label(side) for side in self.sides if side.still_improving]:
            sentences.append(f"Still improving {marks.IMPROVING}, so more epochs may change this: {', '.join(late)}.")
        return " ".join(sentences)

    def _finding(self) -> str:
        if self.result.interval is None:
            return "No verdict: one seed says nothing of how much seeds vary. Run at least two of each."
        if self.better is None:
            return "These runs cannot tell the two apart: the choice of seeds and test images could explain the gap."
        return f"{self.label(self.better)} is better, by more than the choice of seeds and test images would explain."

    def advice(self) -> str | None:
        """Returns a sentence on how many seeds are needed, or None if that cannot be estimated."""
        outlook = self.result.outlook
        if outlook is None or not self.size:
            return None
        if (seeds := self.seeds_needed) is None:
            return (
                f"No number of seeds would settle a true difference of {self.size:.2f}: the test set is too small. "
                f"For these two experiments, it can show only differences of {outlook.settles():.2f} points or more."
            )
        chance = f"{POWER:.0%} of the time"
        return f"{pluralize(seeds, 'seed')} of each would settle a true difference of {self.size:.2f}, {chance}."

    def as_dict(self) -> dict[str, Any]:
        """Returns the comparison as a dictionary, for JSON."""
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
            "val_rank": [side.val_rank for side in self.sides],
            "rows_of_method": [side.alternatives for side in self.sides],
            "protocol_differences": self.protocol_differences,
            "differences": self.differences,
            "verdict": self.verdict(),
            "size": self.size,
            "seeds_needed": self.seeds_needed,
            "smallest_size": self.result.outlook and self.result.outlook.settles(),
            "advice": self.advice(),
        }

    def lines(self) -> list[str]:
        """Returns the lines that `compare` prints."""
        result = self.result
        column = Column.named(self.metric, self.first.run.k, ())
        metric = Headline(column.filtered, column.k).name("test", column.term)
        lines = [f"{self.first.run.dataset}, {self.first.world} world, {metric}"]
        for side in self.sides:
            unfinished = len(side.failed) + len(side.missing)
            seeds = pluralize(len(side.records), "seed") + (
                f"; {unfinished} more failed or missing" if unfinished else ""
            )
            lines.append(f"  {self.label(side)}: {side.metric(column.key).mean:.2f} ({seeds})")
            for key in _WARNINGS:
                is_exact = key == "margin_effect" and column.name.endswith("_exact")
                if (remark := marks.MARKS[key].remark(side)) and not is_exact:
                    lines.append(f"    Warning: it {remark}.")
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
        if described := list(self._difference_lines()):
            lines += ["  What differs:", *(f"    {line}" for line in described)]
        advice = self.advice() if self.asked_size or not self.better else None
        return [*lines, *(f"  {sentence}" for sentence in (self.verdict(), advice) if sentence)]


def _test_of(result: ResultSet) -> tuple[str, str]:
    return result.run.content.split, result.world


def _protocol_of(result: ResultSet) -> str:
    """Returns only the protocol's settings, because `compare` also accepts experiments that read different features."""
    return json.dumps(result.run.conditions(), sort_keys=True)


def _are_comparable(one: ResultSet, other: ResultSet) -> bool:
    """Returns whether two experiments can be compared.

    Imported scores have no protocol, so they are compared with every experiment on their split and world.
    """
    if one.marks.imported or other.marks.imported:
        return _test_of(one) == _test_of(other)
    return one.protocol_key == other.protocol_key or _protocol_of(one) == _protocol_of(other)


def _against_all(board: Leaderboard, first: str) -> list[Couple]:
    """Pairs `first` with each other method's best experiment on val, and with its own method's other experiments."""
    mine = finished_matching(board, first)
    couples: dict[frozenset[ResultSet], Couple] = {}
    chosen = {result for ranking in board.rankings for result in ranking.val_choices()}
    for own in grouped(mine, lambda result: result.protocol_key).values():
        one = select_one(own, first)
        for other in board.results:
            competes = other in chosen or (other.method == one.method and other.records)
            if competes and other is not one and _are_comparable(one, other):
                couples.setdefault(frozenset((one, other)), (one, other))
    return list(couples.values())


def _against_one(board: Leaderboard, first: str, second: str) -> list[Couple]:
    """Pairs `first` with `second` in each protocol that has both.

    On a split and world without such a protocol, it pairs one experiment of each.
    """
    mine = finished_matching(board, first)
    theirs = finished_matching(board, second)
    couples = []
    for protocol, own in grouped(mine, _protocol_of).items():
        if competitors := [result for result in theirs if _protocol_of(result) == protocol]:
            couples.append((select_one(own, first), select_one(competitors, second)))
    done = {_test_of(result) for result, _ in couples}
    for test, own in grouped(mine, _test_of).items():
        competitors = [result for result in theirs if _test_of(result) == test]
        if competitors and test not in done and (not done or len(own) == len(competitors) == 1):
            couples.append((select_one(own, first), select_one(competitors, second)))
    return couples


def _couples(board: Leaderboard, first: str, second: str) -> list[Couple]:
    couples = _against_all(board, first) if second == "all" else _against_one(board, first, second)
    if not couples or any(one is other for one, other in couples):
        raise UserError(
            f"'{first}' and '{second}' are not two experiments on one split and in one world. See `czsl-bench table`."
        )
    return couples


def left_out(board: Leaderboard, first: str, seconds: Sequence[str], made: Sequence[Comparison]) -> list[str]:
    """Describes the requested experiments that are in no comparison, except those that were not chosen on val."""
    datasets = {result.run.dataset for result in finished_matching(board, first)}
    compared = {(side.method, side.protocol_key) for each in made for side in each.sides}
    asked = board.results if "all" in seconds else [x for second in seconds for x in finished_matching(board, second)]
    found = []
    for result in asked:
        if result.run.dataset in datasets and (result.method, result.protocol_key) not in compared:
            reason = "another split or protocol" if result.records else "no finished seed"
            found.append(f"{board.name(result)} {result.identity} on {result.run.dataset} ({reason})")
    return found


def compare_two(
    couple: Couple, names: tuple[str, str], metric: str, comparisons: int, size: float | None = None
) -> Comparison:
    """Compares two experiments in one metric. `comparisons` is the number of comparisons to correct for."""
    column = Column.named(metric, couple[0].run.k, ())
    sides = []
    for result, name in zip(couple, names, strict=True):
        if not result.metric(column.key).values:
            raise UserError(f"{name} has no {metric}. Choose another --metric.")
        tests = []
        for seed, path in result.folders.items():
            require_consistent(result.records[seed], SeedFolder(path))
            tests.append(Summary.load(SeedFolder(path).summary("test")))
        sides.append([Thresholds.of(test.judged(column.filtered), column.k) for test in tests])
    same_images = all(record.details.same_rows for result in couple for record in result.records.values())
    found = difference(sides, [not result.marks.trained for result in couple], column.name, comparisons, same_images)
    return Comparison(*couple, names, metric, found, comparisons, size)


def _shared_headline(couple: Couple) -> str:
    first, second = (result.headline() for result in couple)
    return Headline(first.filtered and second.filtered, first.k).key()


def compare(
    board: Leaderboard, first: str, seconds: Sequence[str], metrics: Sequence[str] = (), size: float | None = None
) -> list[Comparison]:
    """Compares `first` with each of `seconds` in each metric, and corrects for the number of comparisons."""
    for metric in metrics:
        if metric not in _COMPARABLE:
            raise UserError(f"Cannot compare by '{metric}'. {suggestion(metric, _COMPARABLE)}")
    couples = dict.fromkeys(couple for second in seconds for couple in _couples(board, first, second))
    asked = [(couple, metric) for couple in couples for metric in metrics or [_shared_headline(couple)]]
    return [
        compare_two(couple, (board.name(couple[0]), board.name(couple[1])), metric, len(asked), size)
        for couple, metric in asked
    ]
