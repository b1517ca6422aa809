"""Chooses the columns of a table and their headings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from czsl_bench.errors import printable
from czsl_bench.records.conditions import as_typed
from czsl_bench.records.result_set import grouped
from czsl_bench.reporting.columns import Column, Purpose, default_names, known_settings
from czsl_bench.reporting.filtering import full_key
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.tables import Heading, Style

# The characters that remain for settings in a terminal of 80 columns, beside a name and the default columns.
_TERMINAL_ROOM = 28
_TERMINAL_ROOM_WITH_STD = 13


@dataclass(frozen=True)
class Slot:
    """A column placed in a table. It shows a setting, a metric or cost of one dataset, or a mean over datasets."""

    column: Column
    heading: Heading
    # By dataset: the key of the metric or cost, and the dataset's k. It is empty for a setting.
    sources: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    is_mean: bool = False


SEEDS = Slot(Column("setting", "n"), Heading("n", "n"))
MEAN_RANK = Slot(Column("setting", "mean_rank"), Heading("mean_rank", "Mean rank"))


class Slots:
    """Chooses the columns for the tables of one leaderboard."""

    def __init__(self, board: Leaderboard, style: Style, dataset_title: Callable[[str], str]) -> None:
        self.board = board
        self.style = style
        self.dataset_title = dataset_title
        self.paper = style.layout == "paper"
        self.settings = known_settings(board.results, [*style.columns, *style.labels])
        self.has_defaults = all(Column.named(name, 1, self.settings).kind == "setting" for name in style.columns)

    def of(self, rankings: Sequence[Ranking]) -> list[Slot]:
        """Returns the columns of the table that shows these rankings."""
        with_val = self.paper and any(ranking.has_alternatives for ranking in rankings)
        by_dataset = grouped(rankings, lambda ranking: ranking.dataset)
        # A dataset with only failed seeds would have nothing but dashes. The notes still name the failures.
        finished = {ranking.dataset for ranking in rankings if any(result.records for result in ranking.results)}
        by_dataset = {dataset: own for dataset, own in by_dataset.items() if dataset in finished} or by_dataset
        columns = {dataset: self._columns(own, with_val) for dataset, own in by_dataset.items()}
        slots = [self._setting(Column("setting", key)) for key in self._ablated(rankings)]
        for dataset, own in columns.items():
            slots += [self._slot(column, dataset, by_dataset[dataset][-1].run.k) for column in own]
        if self.style.average:
            slots += self._means(columns, {dataset: own[-1].run.k for dataset, own in by_dataset.items()})
        slots = list({slot.heading.key: slot for slot in slots}.values())
        return sorted(slots, key=lambda slot: bool(slot.sources)) if self.paper else slots

    def _columns(self, rankings: Sequence[Ranking], with_val: bool) -> list[Column]:
        """Returns the columns for the rankings of one dataset."""
        purpose: Purpose = "paper" if self.paper else self.style.purpose
        results = [result for ranking in rankings for result in ranking.results]
        columns = []
        for headline in dict.fromkeys(ranking.headline() for ranking in rankings):
            names = list(self.style.columns)
            if self.has_defaults:
                names += [f"val_{headline.key()}"] if with_val else []
                names += default_names(purpose, headline, results)
            columns += [Column.named(name, headline.k, self.settings) for name in names]
        return columns

    def _ablated(self, rankings: Sequence[Ranking]) -> list[str]:
        """Returns the settings that get a column automatically.

        Other settings that differ appear in the rows' names.
        """
        keys = [] if self.style.columns else self.board.ablated(rankings)
        if self.paper or self.style.purpose != "terminal":
            return keys
        results = [result for ranking in rankings for result in ranking.results]
        widths = [max(len(key), *(len(as_typed(each.conditions.get(key))) for each in results)) + 1 for key in keys]
        with_std = self.style.std and any(len(result.records) > 1 for result in results)
        return keys if sum(widths) <= (_TERMINAL_ROOM_WITH_STD if with_std else _TERMINAL_ROOM) else []

    def _setting(self, column: Column) -> Slot:
        return Slot(column, Heading(column.key, printable(column.key), is_text=True))

    def _slot(self, column: Column, dataset: str, k: int) -> Slot:
        if column.kind == "setting":
            return self._setting(column)
        if self.paper:
            group = printable(self.dataset_title(dataset)) + ("" if k == 1 else f" (top {k})")
            heading = Heading(f"{dataset}/{column.key}", _paper_heading(column, k), group)
        else:
            with_k = column.name.startswith("auc") or (column.k, k) != (1, 1)
            heading = Heading(column.key, column.heading(with_k), column.split.title())
        return Slot(column, heading, {dataset: (column.key, k)})

    def _means(self, columns: Mapping[str, Sequence[Column]], ks: Mapping[str, int]) -> list[Slot]:
        """Returns a mean column for each metric that all datasets have.

        The mean is called mixed if the datasets differ in k or in filtering.
        """
        slots = []
        for alike in zip(*columns.values(), strict=False):
            first = alike[0]
            if first.kind != "metric" or len({(column.split, column.name) for column in alike}) > 1:
                continue
            if len({column.key for column in alike}) == 1:
                heading = Heading(f"mean/{first.key}", _paper_heading(first, min(ks.values())), "Mean")
            else:
                name = _paper_heading(replace(first, filtered=False, k=0), 0)
                heading = Heading(f"mean/{first.split}_{first.name}@mixed", name, "Mean (mixed)")
            sources = {dataset: (column.key, ks[dataset]) for dataset, column in zip(columns, alike, strict=True)}
            slots.append(Slot(first, heading, sources, is_mean=True))
        return slots

    def headings(self, slots: Sequence[Slot]) -> list[Heading]:
        """Returns the columns' headings, with the names that the user gave with --label."""
        keys = {key for slot in slots for key in _label_keys(slot.column)}
        labels = {full_key(name, {*keys, *self.settings}): text for name, text in self.style.labels.items()}
        headings = []
        for slot in slots:
            text = next((labels[key] for key in _label_keys(slot.column) if key in labels), None)
            headings.append(replace(slot.heading, name=printable(text)) if text else slot.heading)
        return headings


def _label_keys(column: Column) -> list[str]:
    name = f"{column.name}_filtered" if column.filtered else column.name
    return [column.key, name] if name else [column.key]


def _paper_heading(column: Column, k: int) -> str:
    heading = column.heading(with_k=column.k != k)
    return f"Val {heading}" if column.split == "val" else heading
