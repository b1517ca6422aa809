"""Selects the experiments of one table or plot of a paper, and gives them the author's names."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from czsl_bench.errors import UserError, suggestion
from czsl_bench.records.conditions import as_typed, differing
from czsl_bench.records.result_set import ResultSet, grouped
from czsl_bench.reporting.columns import Column, known_settings
from czsl_bench.reporting.filtering import filter_where, full_key
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.labels import Label
from czsl_bench.reporting.layout.blocks import Entry, conflicts
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking, build_rankings, dataset_names
from czsl_bench.reporting.paper.rows import Member, Row, SuiteResults
from czsl_bench.sweeps.suite_file import Exhibit


@dataclass(eq=False)
class RowLine(Entry):
    """One printed line of an entry of `rows`. Its `keys` are the settings that the entry's grid varies."""

    row: Row = field(kw_only=True)
    member: Member = field(kw_only=True)  # on one of its datasets
    text: str = field(kw_only=True)  # the line's name, without the grid's values
    setting_names: Mapping[str, str] = field(kw_only=True)

    def name(self, title: Callable[[str], str] = str, shown: Sequence[str] = ()) -> str:
        cell = self.member.cell
        keys = [key for key in self.keys if key in cell and key not in shown]
        details = ", ".join(f"{self.setting_names.get(key, key)}={as_typed(cell[key])}" for key in keys)
        return f"{self.text} ({details})" if details else self.text


class PaperBoard(Leaderboard):
    """The leaderboard of one table or plot of a paper."""

    def __init__(self, suite: SuiteResults, exhibit: Exhibit, names: Mapping[str, str], cards: Cards) -> None:
        """Selects the exhibit's experiments. `names` holds a placeholder for each name that the author gave."""
        self.suite = suite
        self.names = names
        self.cards = cards
        self.rows = suite.rows(exhibit.rows)
        for dataset in exhibit.datasets:
            if dataset not in suite.datasets:
                raise UserError(f"The suite has no dataset '{dataset}'. {suggestion(dataset, suite.datasets)}")
        datasets = exhibit.datasets or suite.datasets
        self.sources: dict[ResultSet, tuple[Row, Member]] = {}
        for row in self.rows:
            for member in row.members:
                if member.run.dataset in datasets:
                    # Two rows may show one experiment. A table identifies rows by their results, so each gets a copy.
                    result = copy.copy(member.result)
                    result.variants = [member.run.variant] if member.run.variant else []
                    self.sources[result] = row, member
        if not self.sources:
            raise UserError(f"None of its rows has run on {', '.join(datasets)}. {suite.how_to_run}")
        results = filter_where(list(self.sources), exhibit.where)
        user_order = {result: self.rows.index(self.sources[result][0]) for result in results}
        rankings = build_rankings(results, dataset_names(results, ()), datasets, user_order)
        super().__init__(rankings, {result: Label(result, "", ()) for result in results}, user_order, suite.results, [])
        self.settings = known_settings(suite.results, ["all"])
        self.setting_names = {
            key: text for key in self.settings for name, text in names.items() if f".{key}".endswith(f".{name}")
        }
        self.line_of = {
            result: line for ranking in rankings for line in self.lines([ranking]) for result in line.results.values()
        }

    def lines(self, rankings: Sequence[Ranking]) -> list[RowLine]:
        """Returns the lines of one block. The rows are in the author's order, and a row's lines are sorted by val."""
        lines: dict[tuple[object, ...], RowLine] = {}
        for ranking in rankings:
            for result in ranking.results:
                row, member = self.sources[result]
                key = (row,) if row.is_choice else (row, member.run.variant, member.run.cell)
                if key not in lines:
                    lines[key] = self._line(row, member)
                self._require_same_code(lines[key], result)
                lines[key].results[ranking.dataset] = result
        return sorted(lines.values(), key=lambda line: (self.user_order[line.first], -_mean_on_val(line)))

    def _line(self, row: Row, member: Member) -> RowLine:
        text = self.cards.title(row.method) + (f" ({row.variant})" if row.variant else "")
        text = self._given_name(row) or text
        if row.is_choice:
            return RowLine("", [], row=row, member=member, text=text, setting_names={})
        variant = member.run.variant
        if variant and len({other.run.variant for other in row.members}) > 1:
            text = self.names.get(f"{row.method} ({variant})") or self.names.get(variant) or f"{text} ({variant})"
        keys = differing([other.cell for other in row.members if other.run.variant == variant])
        return RowLine("", keys, row=row, member=member, text=text, setting_names=self.setting_names)

    def _given_name(self, row: Row) -> str | None:
        spellings = [row.name, *([f"{row.method} ({row.variant})", row.variant] if row.variant else [row.method])]
        if text := next((self.names[name] for name in spellings if name in self.names), None):
            return text
        return f"{self.names[row.method]} ({row.variant})" if row.method in self.names else None

    def _require_same_code(self, line: RowLine, result: ResultSet) -> None:
        for other in line.results.values():
            unlike_code = {"source", "version"}.intersection(conflicts(result, other))
            if unlike_code or self.sources[result][1].run.options != self.sources[other][1].run.options:
                raise UserError(
                    f"The row '{line.row.name}' last ran with other code or another --set on {result.run.dataset} "
                    f"than on {other.run.dataset}. {self.suite.how_to_run}"
                )

    def name(self, result: ResultSet) -> str:
        return self.line_of[result].name()

    def display_name(self, result: ResultSet) -> str:
        return self.name(result)

    def family(self, result: ResultSet) -> str:
        return self.line_of[result].text

    def ablated(self, rankings: Sequence[Ranking]) -> list[str]:
        """Returns no settings, because a setting gets a column only if the author asks for one."""
        return []

    def dataset_title(self, dataset: str) -> str:
        return self.names.get(dataset) or self.cards.dataset_title(dataset)

    def without_ids(self, note: str) -> str:
        """Replaces each experiment id in a note by the name of its row, which a paper's reader can look up."""
        for member in self.suite.members:
            if (mention := f"{member.run.method} {member.run.id}") in note:
                row = Row(member.run.variant or member.run.method, member.run.method, member.run.variant, [member])
                note = note.replace(mention, self._line(row, member).text)
        return note

    def column_name(self, key: str, k: int) -> str | None:
        """Returns the author's name for the column with this key, on a dataset with this k, or None."""
        if key in self.settings:
            return self.setting_names.get(key)
        return next((text for name, text in self.names.items() if key in (name, _column_key(name, k))), None)


def _mean_on_val(line: RowLine) -> float:
    means = [result.auc("val").mean for result in line.results.values() if result.records]
    return fmean(means) if means else -1


def _column_key(name: str, k: int) -> str | None:
    try:
        return Column.named(name, k, ()).key
    except UserError:
        return None


def require_known_names(names: Collection[str], suite: SuiteResults, quoted: Collection[str]) -> None:
    """Raises UserError unless each of `names` is a row, a dataset, a column, a setting or a quoted method."""
    settings = known_settings(suite.results, ["all"])
    variants = grouped(suite.members, lambda member: f"{member.run.method} ({member.run.variant})")
    known = {
        *suite.names,
        *suite.suite.variants,
        *suite.suite.file.datasets,
        *suite.datasets,
        *quoted,
        "n",
        "mean_rank",
    }
    for name in names:
        if name.removesuffix("@val") in {*known, *variants} or _column_key(name, 1):
            continue
        if not any(f".{key}".endswith(f".{name}") for key in settings):
            hint = suggestion(name, {*known, *settings, "auc", "hm", "seen", "unseen"})
            raise UserError(f"`names` has '{name}', which is no row, column or dataset. {hint}")
        full_key(name, settings)  # raises an error if several settings end in this name
