"""The marks beside a row's name, and the notes under a table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from czsl_bench.data.split import GROUPS
from czsl_bench.evaluation.metrics import FILTERED_NAMES, VAL_BIAS_NAMES
from czsl_bench.evaluation.statistics import ALPHA
from czsl_bench.reporting.cards import Cards
from czsl_bench.reporting.columns import Column
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.marks import MARKS
from czsl_bench.reporting.rows import Key, Row, grouped
from czsl_bench.reporting.tables import Style

_HIGHLIGHTS = {
    "ties": " Bold: the best of a column{}, and the rows within two pooled standard deviations that Welch's t-test "
    f"over seeds cannot tell from it (two-sided, {ALPHA:.0%}, Holm's correction).",
    "top2": " Bold: the best mean of a column{}. Underlined: the second best.",
    "none": "",
}
_COSTS = {
    "params": "Params: those that were trained.",
    "time": "Time: one seed's training and evaluation, without the backbone's one pass over the images.",
    "memory": "Memory: the peak of a seed's first process.",
    "gpu_memory": "GPU memory: the peak on a seed's first device.",
    "total_params": "All params: with the frozen backbone.",
    "flops": "FLOPs: of the matrix products for one image, from its pixels to its scores for all test candidates.",
    "latency": "Latency: the time for the same, in seed 0.",
    "train_time": "Train time: one seed's epochs, without val.",
    "eval_time": "Eval time: one seed's passes over val and test.",
}


class Place(NamedTuple):
    """Where a table has a row."""

    line: str
    block: str  # in brackets; empty for the first
    dataset: str


Names = Mapping[Row, Place]


def who(rows: Iterable[Row], names: Names) -> str:
    """The rows' lines, each with its block and its datasets unless all of them are meant."""
    of_name, of_line = Counter(place.line for place in names.values()), Counter(place[:2] for place in names.values())
    parts = []
    for name, places in grouped(map(names.__getitem__, rows), lambda place: place.line).items():
        if len(places) == of_name[name]:
            parts.append(name)
            continue
        for block, own in grouped(places, lambda place: place.block).items():
            datasets = "" if len(own) == of_line[name, block] else f" on {' and '.join(place.dataset for place in own)}"
            parts.append(name + block + datasets)
    return ", ".join(parts)


def _inverted(found: Mapping[Row, Iterable[Key]]) -> dict[Key, list[Row]]:
    rows = defaultdict(list)
    for row, items in found.items():
        for item in items:
            rows[item].append(row)
    return rows


def signs(rows: Sequence[Row]) -> str:
    return "".join(
        dict.fromkeys(remark.sign for mark in MARKS.values() for row in rows for remark in mark.remarks(row))
    )


def how_to_read(style: Style, seeds: str, blocks: int) -> str:
    cells = f"mean ± sample standard deviation over {seeds}" if style.std else f"mean over {seeds}"
    return f"Percent; {cells}.{_HIGHLIGHTS[style.highlight].format(' within a block' if blocks > 1 else '')}"


def on_rows(names: Names, style: Style) -> list[str]:
    notes = []
    for mark in MARKS.values():
        for (sign, meaning, particular), rows in _inverted({row: mark.remarks(row) for row in names}).items():
            whose = "Every row" if not sign and 1 < len(rows) == len(names) else who(rows, names)
            notes.append(f"{sign} {whose}: {meaning}".lstrip() if particular else f"{sign} {meaning}")
    if style.highlight == "ties" and len(names) > 1 and any(len(r.records) == 1 and r.marks.trained for r in names):
        notes.append("With one seed there is no test: its bold marks only the best mean, not a real difference.")
    return notes


def on_schedules(names: Names) -> list[str]:
    trained = [row for row in names if row.takes_steps and row.run.settings.train]
    groups = grouped(
        trained, lambda row: "{} at batch {}".format(*map(row.run.settings.train.get, ("epochs", "batch_size")))
    )
    parts = [schedule if len(groups) == 1 else f"{schedule} for {who(own, names)}" for schedule, own in groups.items()]
    return [f"Epochs: {'; '.join(parts)}."] if parts else []


def on_columns(columns: Sequence[Column], rows: Iterable[Row], style: Style) -> list[str]:
    notes, metrics = [], dict.fromkeys(column.metric for column in columns)
    if not metrics.keys().isdisjoint(VAL_BIAS_NAMES):
        notes.append("At val bias: on test, under the one bias that had the best HM on val.")
    if not metrics.keys().isdisjoint(FILTERED_NAMES):
        notes.append("Filtered: an image's other true pairs are not among its rivals.")
    if not metrics.keys().isdisjoint(GROUPS):
        notes.append("Seen pair to New both: top-1 accuracy at the best HM's bias. A new word is in no training pair.")
    if costs := [_COSTS[metric] for metric in metrics if metric in _COSTS]:
        devices = sorted(
            {str(r.hardware["device"]) for row in rows for r in row.records.values() if "device" in r.hardware}
        )
        notes.append(" ".join(costs) + (f" Measured on: {', '.join(devices)}." if devices else ""))
    if style.mean_rank:
        notes.append(
            "Mean rank: over the figures as printed, among the rows of a block that have them all. Lower is better."
        )
    return notes


def on_ranking(ranking: Ranking) -> list[str]:
    if not ranking.differences:
        return []
    return [f"Ranked apart from this dataset's other runs by: {', '.join(ranking.differences)}."]


def on_departures(datasets: Mapping[Row, str], names: Names, cards: Cards) -> list[str]:
    """How the rows that have a published figure differ from the runs behind it. What they share is said once."""
    compared = {row: names[row] for row in datasets}
    found = _inverted({row: cards.departures(row, dataset) for row, dataset in datasets.items()})
    notes = []
    for rows, own in grouped(found, lambda departure: tuple(found[departure])).items():
        whose = f", for {who(rows, compared)}" if len(rows) < len(compared) else ""
        notes.append(f"Unlike the published runs{whose}: {'; '.join(own)}.")
    changed = {row: cards.changed_settings(row, dataset) for row, dataset in datasets.items()}
    if unknown := [row for row, keys in changed.items() if keys is None and row.marks.trained]:
        notes.append(f"The settings of the published runs are not known for {who(unknown, compared)}.")
    for keys, alike in grouped(filter(changed.get, changed), lambda row: ", ".join(changed[row] or ())).items():
        notes.append(f"Not all settings are their authors' for {who(alike, compared)}: {keys}.")
    if compared and not notes:
        notes.append("The split's counts, the protocol and the settings are those of the published runs.")
    for method in dict.fromkeys(row.run.method for row in datasets if not row.marks.imported):
        if remaining := cards.still_differs(method):
            notes.append(f"{cards.title(method)} differs from its authors' code: {'; '.join(remaining)}.")
    return notes
