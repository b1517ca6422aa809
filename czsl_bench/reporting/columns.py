"""The kinds of table columns: metrics, costs and settings. Each cost is declared once, in COSTS."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from czsl_bench.errors import UserError, format_size, suggestion
from czsl_bench.evaluation.metrics import GROUP_METRICS, KEYS, METRICS, VAL_BIAS_METRICS
from czsl_bench.evaluation.statistics import Seeds
from czsl_bench.evaluation.summary import KS
from czsl_bench.records.formats import Record
from czsl_bench.records.headline import Headline
from czsl_bench.records.result_set import ResultSet, metric_of

Purpose = Literal["terminal", "ranking", "report", "paper"]
_SPLITS = ("val", "test")
_ALL_METRICS = METRICS | VAL_BIAS_METRICS | GROUP_METRICS
METRIC_KEYS = (
    *(f"{split}_{key}" for split in _SPLITS for key in KEYS),
    *(f"test_{name}@{k}" for k in KS for name in VAL_BIAS_METRICS),
)
# Only some datasets have these metrics.
OPTIONAL_METRIC_KEYS = tuple(
    f"{split}_{key}" for split in _SPLITS for key in (*(key.replace("@", "_filtered@") for key in KEYS), *GROUP_METRICS)
)
FILTERED = "An image's other true pairs do not count against it."
# A dataset has an open vocabulary if more than this share of its test images have new words. C-GQA has a few by chance.
_OPEN_VOCABULARY_SHARE = 0.1


def _format_count(value: float) -> str:
    if value >= 1e6:
        return f"{value / 1e6:.1f}M"
    return f"{value / 1e3:.1f}k" if value >= 1e3 else f"{value:.0f}"


def _format_flops(value: float) -> str:
    return f"{value / 1e9:.2f}G" if value >= 1e8 else f"{value / 1e6:.2f}M"


def _format_duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"


@dataclass(frozen=True)
class Cost:
    """The declaration of one cost, such as time or memory. `--columns`, JSON, CSV and the report's glossary use it."""

    key: str
    heading: str
    explanation: str
    read: Callable[[Record], Any]
    text: Callable[[float], str]
    of_inference: bool = False  # seed 0 measures it for the whole experiment, without test-time adaptation
    depends_on_hardware: bool = True


_COSTS = (
    Cost(
        "params",
        "Params",
        "The number of trained parameters.",
        lambda record: record.parameters,
        _format_count,
        depends_on_hardware=False,
    ),
    Cost(
        "time",
        "Time",
        "One seed's training and evaluation, without the backbone's one pass over the images.",
        lambda record: record.times.get("total"),
        _format_duration,
    ),
    Cost(
        "memory",
        "Memory",
        "The peak memory of a seed's first process.",
        lambda record: record.hardware.get("peak_memory"),
        format_size,
    ),
    Cost(
        "gpu_memory",
        "GPU memory",
        "The peak memory on a seed's first GPU.",
        lambda record: record.hardware.get("peak_gpu_memory") or None,
        format_size,
    ),
    Cost(
        "total_params",
        "All params",
        "All parameters that scoring uses, with those of the frozen backbone.",
        lambda record: record.inference.get("total_params"),
        _format_count,
        of_inference=True,
        depends_on_hardware=False,
    ),
    Cost(
        "flops",
        "FLOPs",
        "The operations of the matrix products for one image, from its pixels to its scores for all test candidates.",
        lambda record: record.inference.get("flops"),
        _format_flops,
        of_inference=True,
        depends_on_hardware=False,
    ),
    Cost(
        "latency",
        "Latency",
        "The time for one image, from its pixels to its scores for all test candidates.",
        lambda record: record.inference.get("latency"),
        lambda seconds: f"{1000 * seconds:.1f} ms",
        of_inference=True,
    ),
    Cost(
        "train_time",
        "Train time",
        "The time of one seed's epochs, without val.",
        lambda record: record.times.get("train"),
        _format_duration,
    ),
    Cost(
        "eval_time",
        "Eval time",
        "The time of one seed's passes over val and test.",
        lambda record: record.times.get("eval"),
        _format_duration,
    ),
)
COSTS = {cost.key: cost for cost in _COSTS}


def seed_value(record: Record, key: str) -> float | None:
    """Returns one seed's metric or cost, or None if the record lacks it."""
    if key not in COSTS:
        return metric_of(record, key)
    cost = None if record.marks.rescored else COSTS[key].read(record)  # rescoring is not the model's cost
    return cost if isinstance(cost, int | float) else None


def seeds_of(result: ResultSet, key: str) -> Seeds:
    """Returns each seed's value of a metric or a cost.

    The result is empty if a seed lacks a value that it should have.
    """
    if key not in COSTS:
        return result.metric(key)
    values = [value for record in result.records.values() if (value := seed_value(record, key)) is not None]
    return Seeds(values if len(values) == len(result.records) or COSTS[key].of_inference else [])


@dataclass(frozen=True)
class Column:
    """What one column of a table shows: a metric, a cost or a setting."""

    kind: Literal["metric", "cost", "setting"]
    key: str  # as in JSON
    split: str = ""  # "val" or "test"
    name: str = ""  # of the metric or the cost
    filtered: bool = False
    k: int = 0

    @classmethod
    def named(cls, name: str, k: int, settings: Collection[str]) -> "Column":
        """Returns the column that a user's name means. For example, `hm` is short for test_hm at the dataset's k."""
        typed = name.strip().lower()
        if typed in COSTS:
            return cls("cost", typed, name=typed)
        if found := [setting for setting in settings if setting.lower() == typed]:
            return cls("setting", name if name in found else found[0])
        key = typed if typed.startswith(("val_", "test_")) else f"test_{typed}"
        if "@" not in key and key not in OPTIONAL_METRIC_KEYS:
            key = f"{key}@{k}"
        if key not in METRIC_KEYS and key not in OPTIONAL_METRIC_KEYS:
            raise UserError(f"There is no column '{name}'. {_hint(typed, key, settings)}")
        split, _, rest = key.partition("_")
        metric, _, at = rest.partition("@")
        return cls("metric", key, split, metric.removesuffix("_filtered"), metric.endswith("_filtered"), int(at or 0))

    @property
    def term(self) -> str:
        """The column's term in the glossary."""
        if self.kind == "setting":
            return self.key
        return COSTS[self.name].heading if self.kind == "cost" else _ALL_METRICS[self.name].heading

    @property
    def explanation(self) -> str:
        """The glossary's explanation of the column."""
        if self.kind == "setting":
            return "A setting, under the name that --set takes."
        return COSTS[self.name].explanation if self.kind == "cost" else _ALL_METRICS[self.name].explanation

    def heading(self, with_k: bool = False) -> str:
        """Returns the column's heading, such as "AUC@1" or "Filtered HM"."""
        name, at, rest = self.term.partition(" at ") if self.kind == "metric" else (self.term, "", "")
        if with_k and self.k:
            name = f"{name}@{self.k}"
        return f"Filtered {name}" if self.filtered else name + at + rest

    def text(self, value: float) -> str:
        """Formats a value of this column."""
        return COSTS[self.name].text(value) if self.kind == "cost" else f"{value:.1f}"


def _hint(typed: str, key: str, settings: Collection[str]) -> str:
    if endings := [setting for setting in settings if setting.endswith(f".{typed}")]:
        return suggestion(endings[0], endings)
    if "@" in typed:
        return suggestion(key, METRIC_KEYS)
    return suggestion(typed, [*_ALL_METRICS, *(f"{name}_filtered" for name in METRICS), *COSTS, *settings])


def default_names(purpose: Purpose, headline: Headline, results: Sequence[ResultSet]) -> list[str]:
    """Returns the default columns for experiments on one dataset.

    Val comes first, so that it is beside the settings.
    """
    val = f"val_{headline.key()}"
    test_aucs = [headline.key("auc", k) for k in KS]
    val_aucs = [f"val_{key}" for key in test_aucs]
    accuracies = [headline.key(name) for name in ("hm", "seen", "unseen", "attr", "obj")]
    if purpose == "terminal":
        return [val, *test_aucs, headline.key("hm")]
    names = {
        "ranking": [*val_aucs, *test_aucs, *accuracies],
        "report": [val, headline.key(), *accuracies, *test_aucs, *val_aucs],  # a phone shows only the first few
        "paper": [headline.key(name) for name in ("seen", "unseen", "hm", "auc")],
    }[purpose]
    new_share = max((record.details.new_share for result in results for record in result.records.values()), default=0)
    if new_share > (_OPEN_VOCABULARY_SHARE if purpose == "paper" else 0):
        names += GROUP_METRICS
    return list(dict.fromkeys(names))


def known_settings(results: Sequence[ResultSet], names: Sequence[str]) -> set[str]:
    """Returns all the settings that `names` could refer to."""
    return {key for result in results for key in result.settings} if names else set()
