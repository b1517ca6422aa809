"""What a column can hold: a figure, a cost or a setting."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from czsl_bench.data.split import GROUPS
from czsl_bench.errors import UserError, size, suggestion
from czsl_bench.evaluation.metrics import NAMES, VAL_BIAS_NAMES
from czsl_bench.evaluation.summary import KS
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.rows import COSTS, FIGURES, MORE_FIGURES, Row, grouped
from czsl_bench.reporting.tables import Heading

DEFAULTS = {
    "ranking": (*(f"{part}_auc@{k}" for part in ("val", "test") for k in KS), "hm", "seen", "unseen", "attr", "obj"),
    # A phone shows only the first few.
    "report": ("auc", "hm", "seen", "unseen", "attr", "obj", *(f"{p}_auc@{k}" for p in ("test", "val") for k in KS)),
    "paper": ("seen", "unseen", "hm", "auc"),
}
HEADINGS = {
    **dict(zip(NAMES, ("AUC", "HM", "Seen", "Unseen", "Attr", "Obj", "Exact AUC"), strict=True)),
    **dict(zip(GROUPS, ("Seen pair", "Unseen pair", "New attr", "New obj", "New both"), strict=True)),
    **dict(zip(VAL_BIAS_NAMES, ("Seen", "Unseen", "HM"), strict=True)),
    **dict(
        zip(
            COSTS,
            ("Params", "Time", "Memory", "GPU memory", "All params", "FLOPs", "Latency", "Train time", "Eval time"),
            strict=True,
        )
    ),
}
HEADINGS |= {f"{name}_filtered": f"Filtered {HEADINGS[name]}" for name in NAMES}
_SHARE_OF_AN_OPEN_VOCABULARY = 0.1  # of the test images; C-GQA has a few new words by accident


def default_names(layout: str, rankings: Sequence[Ranking]) -> list[str]:
    """The usual columns, for the rankings of one dataset."""
    names = list(DEFAULTS[layout])
    if any(ranking.run.filtered for ranking in rankings):
        names = [re.sub("(@|$)", r"_filtered\1", name, count=1) for name in names]
    records = [record for ranking in rankings for row in ranking.rows for record in row.records.values()]
    share = max((record.details.new_share for record in records), default=0)
    return names + (list(GROUPS) if share > (_SHARE_OF_AN_OPEN_VOCABULARY if layout == "paper" else 0) else [])


@dataclass(frozen=True)
class Column:
    kind: Literal["figure", "cost", "setting"]
    key: str  # as in JSON
    part: str = ""  # "val" or "test"
    metric: str = ""  # a key of HEADINGS
    k: int = 0

    @classmethod
    def named(cls, name: str, k: int, settings: Collection[str]) -> "Column":
        """`hm` is short for test_hm at the dataset's k."""
        key = name.strip().lower()
        if key in COSTS:
            return cls("cost", key, metric=key)
        if found := [setting for setting in settings if setting.lower() == key]:
            return cls("setting", name if name in found else found[0])
        figure = key if key.startswith(("val_", "test_")) else f"test_{key}"
        figure = figure if "@" in figure or figure in MORE_FIGURES else f"{figure}@{k}"
        if figure not in FIGURES and figure not in MORE_FIGURES:
            short = [*HEADINGS, *settings]
            tails = [setting for setting in settings if setting.endswith(f".{key}")]
            hint = suggestion(*((tails[0], tails) if tails else (figure, FIGURES) if "@" in key else (key, short)))
            raise UserError(f"There is no column '{name}'. {hint}")
        part, _, rest = figure.partition("_")
        metric, _, at = rest.partition("@")
        return cls("figure", figure, part, metric, int(at or 0))

    def heading(self, with_k: bool = False) -> str:
        if self.kind == "setting":
            return self.key
        name = f"{HEADINGS[self.metric]}@{self.k}" if with_k and self.k else HEADINGS[self.metric]
        return f"{name} at val bias" if self.metric in VAL_BIAS_NAMES else name

    def text(self, value: float) -> str:
        if self.key == "flops":
            return f"{value / 1e9:.2f}G" if value >= 1e8 else f"{value / 1e6:.2f}M"
        if self.key == "latency":
            return f"{1000 * value:.1f} ms"
        if self.key.endswith("params"):
            return f"{value / 1e6:.1f}M" if value >= 1e6 else f"{value / 1e3:.1f}k" if value >= 1e3 else f"{value:.0f}"
        if self.key.endswith("time"):
            unit, name = (3600, "h") if value >= 7200 else (60, "min") if value >= 120 else (1, "s")
            return f"{value / unit:.1f} {name}"
        return size(value) if self.kind == "cost" else f"{value:.1f}"


def known_settings(rows: Sequence[Row], names: Sequence[str]) -> set[str]:
    """All that `names` could mean."""
    return {key for row in rows for key in row.settings} if names else set()


def ablated(rankings: Sequence[Ranking]) -> list[str]:
    """The settings that differ within a method, if most rows are one of several of their method."""
    groups = [own for ranking in rankings for own in grouped(ranking.rows, lambda row: row.run.method).values()]
    rows = [row for own in groups if len(own) > 1 for row in own]
    if 2 * len(rows) <= sum(map(len, groups)):
        return []
    return list(dict.fromkeys(key for row in rows for key in row.distinct if key in row.settings))


class Slot(NamedTuple):
    """A column on one dataset, or on none if it is about the whole line."""

    dataset: str
    column: Column
    heading: Heading
