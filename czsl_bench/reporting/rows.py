"""Groups seeds into rows, and tells the rows of one method apart."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from czsl_bench.data.split import GROUPS
from czsl_bench.evaluation.metrics import FILTERED_KEYS, KEYS, VAL_BIAS_KEYS
from czsl_bench.evaluation.statistics import Seeds
from czsl_bench.records.formats import Marks, Record, Run
from czsl_bench.records.row_files import names_of
from czsl_bench.records.scanning import StoredRuns

FIGURES = (*(f"{part}_{key}" for part in ("val", "test") for key in KEYS), *(f"test_{key}" for key in VAL_BIAS_KEYS))
_OF_ONE_SEED = ("total_params", "flops", "latency")  # seed 0 measures them for its row
# Only some datasets have these.
MORE_FIGURES = tuple(f"{part}_{key}" for part in ("val", "test") for key in (*FILTERED_KEYS, *GROUPS))
COSTS: dict[str, Callable[[Record], Any]] = {
    "params": lambda record: record.parameters,
    "time": lambda record: record.times.get("total"),
    "memory": lambda record: record.hardware.get("peak_memory"),
    "gpu_memory": lambda record: record.hardware.get("peak_gpu_memory") or None,
    **{key: lambda record, key=key: record.inference.get(key) for key in _OF_ONE_SEED},
    "train_time": lambda record: record.times.get("train"),
    "eval_time": lambda record: record.times.get("eval"),
}
_LATE = 0.9  # of the epochs
_NEARLY_ALL = 0.99  # of the backbone's weights
_EARLIER_STAGES = ("stage1", "stage2", "stage3")
LAST_STAGE, EARLIER_STAGES, OWN_NETWORK = READS = "the last stage", "earlier stages", "features of its own"
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def differing(descriptions: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys on which they do not all agree."""
    keys = dict.fromkeys(key for description in descriptions for key in description)
    return [key for key in keys if any(other.get(key) != descriptions[0].get(key) for other in descriptions)]


def as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def measured(record: Record, key: str) -> float | None:
    """A figure or a cost. None if the record lacks it."""
    if key in COSTS:
        cost = None if record.marks.rescored else COSTS[key](record)  # rescoring is not what the model cost
        return cost if isinstance(cost, int | float) else None
    part, _, name = key.partition("_")
    if (
        "_filtered" in name
        and record.format >= 3
        and not record.marks.imported
        and "auc_filtered@1" not in record.metrics.test
    ):
        name = name.replace("_filtered", "")  # each image has one attribute
    return (record.metrics.at_val_bias if name in VAL_BIAS_KEYS else getattr(record.metrics, part)).get(name)


@dataclass(eq=False)
class Row:
    """One method with one set of settings."""

    identity: str
    run: Run  # any of its seeds
    records: dict[int, Record] = field(default_factory=dict)  # in the order of their seeds
    folders: dict[int, Path] = field(default_factory=dict)
    failed: set[int] = field(default_factory=set)
    asked: int = 1  # seeds
    revision: int = 1  # of the method's source, counted in the order in which they were first run
    reads: dict[str, str] = field(default_factory=dict)  # what its seeds read and had not declared
    unlike_reads: Sequence[str] = ()  # those in which other seeds of the same id differ
    shared_images: int | None = None  # as any record on its split has it
    # Against the ranking's other rows of the same method:
    namesakes: int = 1  # how many there are, with this one
    hidden_namesakes: bool = False  # whether the table leaves some out
    variant: str = ""  # its variant, if that is its alone
    distinct: Sequence[str] = ()  # the choices in which they differ

    @property
    def name(self) -> str:
        return self.named(self.run.method, () if self.variant else self.distinct, self.variant)

    @property
    def names(self) -> list[str]:
        return [*names_of(self.runs), self.name]

    def named(self, method: str, keys: Iterable[str], variant: str = "") -> str:
        differences = ", ".join(filter(None, [variant, *map(self._choice, keys)]))
        return f"{method} ({differences})" if differences else method

    def _choice(self, key: str) -> str:
        """A setting that was added later is absent where it has its default."""
        if key == "source":
            return "built in" if self.run.built_in else f"revision {self.revision}"
        if key == "id":
            return self.identity
        value = self.settings.get(key)
        if isinstance(value, str) and value in self.run.content.files:
            return f"{key}={value} #{self.run.content.files[value][:6]}"
        return f"{key}={as_typed(self.choices.get(key, 'default'))}"

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """What rows must share to be ranked together: the protocol, and what they made of the backbone."""
        conditions, names = self.run.conditions(), self.marks.reads_from_backbone or ()
        conditions["finetune"] |= (self.marks.backbone_trained or 0) >= _NEARLY_ALL
        early = any(name.startswith(_EARLIER_STAGES) for name in names)
        return conditions | {
            "test_time": self.marks.test_time,
            "reads": OWN_NETWORK if self.marks.own_network else EARLIER_STAGES if early else LAST_STAGE,
        }

    @cached_property
    def choices(self) -> dict[str, Any]:
        reads = {"reads": " ".join(f"{name} #{self.reads.get(name, '')[:6]}" for name in self.unlike_reads)}
        return self.run.choices() | (reads if self.unlike_reads else {})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By their dotted keys."""
        if self.run.marks.imported:
            return {"protocol.world": self.run.settings.protocol.world}
        stored = self.run.settings.model_dump()
        tables = {
            f"{table}.{name}": value
            for table in ("protocol", "train", "method")
            for name, value in stored[table].items()
        }
        return {"preset": stored["preset"], "processes": self.run.processes, **tables}

    @property
    def runs(self) -> Sequence[Run]:
        return list(self.records.values()) or [self.run]

    @cached_property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(run.variant for run in self.runs if run.variant))

    @cached_property
    def marks(self) -> Marks:
        """Each mark that any seed has."""
        own = [run.marks for run in self.runs]
        known = {
            name: [mark for marks in own if (mark := getattr(marks, name)) is not None] for name in Marks.model_fields
        }
        return own[0].model_copy(update={name: max(found, key=bool) for name, found in known.items() if found})

    @property
    def missing(self) -> list[int]:
        return sorted(set(range(self.asked)) - self.records.keys() - self.failed) if self.marks.trained else []

    @property
    def takes_steps(self) -> bool:
        """A method without parameters may still study the training set, but has no epochs to speak of."""
        return self.marks.trained and all(record.parameters != 0 for record in self.records.values())

    @property
    def late_seeds(self) -> list[int]:
        """The seeds whose best val figure came in the last tenth of the epochs."""
        if not self.takes_steps:
            return []
        return [seed for seed, record in self.records.items() if (record.epoch or 0) > _LATE * _epochs(record)]

    @property
    def still_improving(self) -> bool:
        """On a plateau, a few seeds peak late by chance."""
        return 2 * len(self.late_seeds) >= len(self.records) > 0

    @property
    def margin_effect(self) -> float:
        return max((record.details.margin_effect for record in self.records.values()), default=0.0)

    @property
    def first_finished(self) -> str:
        return min((str(record.times.get("finished", "never")) for record in self.records.values()), default="never")

    def seeds(self, key: str) -> Seeds:
        """Empty if any seed lacks the figure, so that a mean is always over all n."""
        values = [value for record in self.records.values() if (value := measured(record, key)) is not None]
        return Seeds(
            values if len(values) == len(self.records) or key in _OF_ONE_SEED else [], exact=not self.marks.trained
        )


def _epochs(record: Record) -> int:
    """A rescored run has no curve."""
    return record.val_curve[-1].epoch if record.val_curve else record.settings.train.get("epochs", 0)


def methods_and_variants(rows: Iterable[Row]) -> set[str]:
    return {name for row in rows for name in (row.run.method, *row.variants)}


def in_order_of_use(rows: Iterable[Row], digest: Callable[[Row], str]) -> dict[str, int]:
    """A number for each digest, which reads better than the digest."""
    digests = dict.fromkeys(digest(row) for row in sorted(rows, key=lambda row: (row.first_finished, digest(row))))
    return {each: number for number, each in enumerate(digests, 1)}


def rows_of(stored: StoredRuns) -> list[Row]:
    rows: dict[str, Row] = {}

    def row_of(run: Run, reads: Mapping[str, str]) -> Row:
        """Seeds that read other content under one name are never averaged."""
        for number in itertools.count(1):
            identity = run.identity() if number == 1 else f"{run.identity()}-{number}"
            row = rows.get(identity) or rows.setdefault(identity, Row(identity, run))
            if all(row.reads.get(name, found) == found for name, found in reads.items()):
                break
        row.reads |= reads
        row.asked = max(row.asked, 1 if run.marks.imported else run.seeds)
        return row

    for folder, record in sorted(stored.records, key=lambda found: found[1].seed):
        row = row_of(record, record.reads)
        kept = row.records.setdefault(record.seed, record).metrics
        if (kept.val, kept.test) != (record.metrics.val, record.metrics.test):
            stored.problems.append(f"{folder} repeats {row.folders[record.seed]} with other figures. It is left out.")
        row.folders.setdefault(record.seed, folder)
    for _, failure in stored.failures:
        row = row_of(failure, {})
        row.failed |= {failure.seed} - row.records.keys()
    for alike in grouped(rows.values(), lambda row: row.identity.partition("-")[0]).values():
        for row in alike if len(alike) > 1 else ():
            row.unlike_reads = differing([other.reads for other in alike])
    for namesakes in grouped(
        (row for row in rows.values() if not row.run.built_in), lambda row: row.run.method
    ).values():
        revisions = in_order_of_use(namesakes, lambda row: row.run.content.source)
        for row in namesakes:
            row.revision = revisions[row.run.content.source]
    shared = {
        row.run.content.split: row.marks.shared_images for row in rows.values() if row.marks.shared_images is not None
    }
    for row in rows.values():
        row.shared_images = shared.get(row.run.content.split)
    return list(rows.values())


def unlike_choices(rows: Sequence[Row]) -> list[str]:
    """Not a setting that all have alike, and that only some ids hold because it acts only in those rows."""
    unlike_settings, everywhere = differing([row.settings for row in rows]), set(rows[0].choices)
    everywhere = everywhere.intersection(*(row.choices for row in rows))
    keys = differing([row.choices for row in rows])
    return [key for key in keys if key in everywhere or key in unlike_settings or key not in rows[0].settings]


def tell_apart(rows: Iterable[Row]) -> None:
    """The rows that a table shows of one protocol."""
    for namesakes in grouped(rows, lambda row: row.run.method).values():
        distinct = unlike_choices(namesakes) or ["id"] if len(namesakes) > 1 else []
        variants = [next(iter(row.variants), "") for row in namesakes]
        for row, variant in zip(namesakes, variants, strict=True):
            row.hidden_namesakes = len(namesakes) < row.namesakes
            row.distinct, row.variant = distinct, variant if variants.count(variant) == 1 else ""
