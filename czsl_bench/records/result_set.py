"""Describes an experiment's results. Tables, plots, comparisons, packs and `status` all use this description."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from czsl_bench.evaluation.statistics import Seeds
from czsl_bench.records.conditions import Versioned, conditions_of, describe, differing, settings_of
from czsl_bench.records.formats import Failure, Marks, Record, Run
from czsl_bench.records.headline import Headline
from czsl_bench.records.lineage import PROBE

# What an experiment takes from the backbone, in the order of a table's blocks.
LAST_STAGE = "the last stage"
EARLIER_STAGES = "earlier stages"
OWN_NETWORK = "features of its own"
READS = (LAST_STAGE, EARLIER_STAGES, OWN_NETWORK)
_EARLIER_STAGES = ("stage1", "stage2", "stage3")
_NEARLY_ALL = 0.99  # of the backbone's weights
_LATE = 0.9  # of the epochs
_FIRST_FORMAT_WITH_FILTERED = 3
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups the items by a key, and keeps their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def metric_of(record: Record, key: str) -> float | None:
    """Returns one seed's metric by a key such as `test_auc@1`, or None if the record lacks it."""
    split, _, name = key.partition("_")
    values = record.metrics.val if split == "val" else record.metrics.test
    if "_at_val_bias" in name:
        values = record.metrics.at_val_bias
    has_filtered = "auc_filtered@1" in record.metrics.test
    if not has_filtered and record.format >= _FIRST_FORMAT_WITH_FILTERED and not record.marks.imported:
        name = name.replace("_filtered", "")  # each image has one attribute, so there is nothing to filter
    return values.get(name)


@dataclass(eq=False)
class ResultSet:
    """An experiment's plan, records and failures."""

    identity: str
    run: Run  # a finished seed if there is one, or else a failure or the plan
    files: dict[Path, Run] = field(default_factory=dict)  # copies included
    apart: dict[str, Any] = field(default_factory=dict)  # how these seeds differ from other seeds with the same id
    wanted_seeds: int = 0  # how many a suite wants, if that is known
    # The scan fills in these fields, which depend on the other experiments:
    held_names: Sequence[str] = ()  # the names that point to it now
    shared_images: int | None = None  # `Marks.shared_images` of any record on the same split
    alternatives: int = 1  # how many experiments its method has under its protocol, including this one
    val_rank: int = 1  # its rank on val among those

    @classmethod
    def of(cls, identity: str, files: dict[Path, Run]) -> "ResultSet":
        run = min(files.values(), key=lambda run: (not isinstance(run, Record), not isinstance(run, Failure), run.seed))
        return cls(identity, run, files)

    @cached_property
    def record_files(self) -> dict[int, Path]:
        """The path of each finished seed's record, ordered by seed. If a seed has copies, the first is used."""
        found = {run.seed: path for path, run in reversed(self.files.items()) if isinstance(run, Record)}
        return dict(sorted(found.items()))

    @cached_property
    def records(self) -> dict[int, Record]:
        """The record of each finished seed, ordered by seed."""
        return {seed: run for seed, path in self.record_files.items() if isinstance(run := self.files[path], Record)}

    @property
    def folders(self) -> dict[int, Path]:
        return {seed: path.parent for seed, path in self.record_files.items()}

    @property
    def runs(self) -> Sequence[Run]:
        """The records or, if no seed has finished, a failure or the plan."""
        return list(self.records.values()) or [self.run]

    @cached_property
    def failed(self) -> list[int]:
        """The seeds that have failed, and have not finished since."""
        return sorted({run.seed for run in self.files.values() if isinstance(run, Failure)} - self.records.keys())

    @cached_property
    def missing(self) -> list[int]:
        """The seeds that were asked for, and have neither finished nor failed."""
        if self.marks.imported or not self.marks.trained:
            return []
        asked = self.wanted_seeds or max(
            (run.seeds for run in self.files.values() if isinstance(run, Record | Failure)), default=0
        )
        return sorted(set(range(asked)).difference(self.records, self.failed))

    @property
    def method(self) -> str:
        return self.run.method

    @property
    def world(self) -> str:
        return self.run.settings.protocol.world

    @cached_property
    def variants(self) -> list[str]:
        """The variants under which its seeds were trained, and the other names that point to it."""
        stored = [run.variant for run in (*self.runs, *self.files.values()) if run.variant]
        return list(dict.fromkeys([*stored, *(name for name in self.held_names if name != self.method)]))

    @property
    def names(self) -> list[str]:
        """The names that a user may give for this experiment, besides its id."""
        with_method = [f"{self.method} ({variant})" for variant in self.variants]
        return [self.method, f"{self.method}-{self.run.identity()}", *self.variants, *with_method]

    def holds(self, name: str) -> bool:
        """Returns whether this name points to the experiment now. A name that it had earlier does not count."""
        spellings = [*self.held_names, *(f"{self.method} ({held})" for held in self.held_names)]
        return name.lower() in map(str.lower, spellings)

    @cached_property
    def marks(self) -> Marks:
        """The marks of all seeds together. The experiment has a mark if any seed has it."""
        first, *others = (run.marks for run in self.runs)
        if all(marks == first for marks in others):
            return first
        joined = {}
        for name in Marks.model_fields:
            known = [mark for marks in (first, *others) if (mark := getattr(marks, name)) is not None]
            joined[name] = max(known, key=bool, default=None)
        return first.model_copy(update=joined)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings by their dotted keys."""
        return settings_of(self.run)

    @cached_property
    def protocol(self) -> dict[str, Any]:
        """What experiments must share to be ranked together: the split, the protocol, and their use of the backbone."""
        protocol = self.run.conditions()
        marks = self.marks
        protocol["finetune"] |= (marks.backbone_trained or 0) >= _NEARLY_ALL
        protocol["test_time"] = marks.test_time
        protocol["trained_elsewhere"] = marks.trained_elsewhere
        protocol["reads"] = LAST_STAGE
        if marks.own_network:
            protocol["reads"] = OWN_NETWORK
        elif any(name.startswith(_EARLIER_STAGES) for name in marks.reads_from_backbone or ()):
            protocol["reads"] = EARLIER_STAGES
        if self.run.parent and self.run.parent.protocol:
            had = sorted(self.run.parent.protocol.items())
            protocol["parent"] = ", ".join(describe(name, value) for name, value in had)
        return protocol

    @cached_property
    def protocol_key(self) -> str:
        """The protocol as a string, for grouping."""
        return repr(sorted(self.protocol.items()))

    @cached_property
    def _acting(self) -> dict[str, Any]:
        """The conditions that affect the results. A setting without effect is left out."""
        names = dict(self.run.settings.protocol)
        protocol = {f"protocol.{name}" if name in names else name: value for name, value in self.protocol.items()}
        return protocol | self.run.choices() | self.apart

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """All that can differ between two experiments: settings with defaults filled in, content, and the parent."""
        return conditions_of(self.run, self.settings, self._acting)

    def described(self, keys: Iterable[str]) -> list[str]:
        """Describes each of these conditions in a few words."""
        return [self.identity if key == "id" else describe(key, self.conditions.get(key)) for key in keys]

    def headline(self) -> Headline:
        return self.run.headline_metric

    def metric(self, key: str) -> Seeds:
        """Returns a metric of each seed. It has no values if any seed lacks it, so a mean is always over all seeds."""
        values = [value for record in self.records.values() if (value := metric_of(record, key)) is not None]
        return Seeds(values if len(values) == len(self.records) else [], exact=not self.marks.trained)

    def auc(self, split: str) -> Seeds:
        """Returns the headline metric of each seed, on val or test."""
        return self.metric(f"{split}_{self.headline().key()}")

    @cached_property
    def val_order(self) -> tuple[bool, bool, float, str]:
        """A sort key that puts the best experiment on val first. The test split is not used, not even for a tie."""
        val = self.auc("val")
        return not val.values, self.marks.outdated, -val.mean if val.values else 0, self.identity

    @property
    def takes_steps(self) -> bool:
        """Whether training has epochs. A method without parameters may study the training set, but it has none."""
        return self.marks.trained and all(record.parameters != 0 for record in self.records.values())

    @property
    def late_seeds(self) -> list[int]:
        """The seeds whose best epoch on val came after nine tenths of the training, or later."""
        if not self.takes_steps:
            return []
        return [seed for seed, record in self.records.items() if (record.epoch or -1) >= _LATE * _epochs(record)]

    @property
    def still_improving(self) -> bool:
        """Whether at least half of the seeds peaked late. On a plateau, a few seeds do so by chance."""
        return bool(self.records) and 2 * len(self.late_seeds) >= len(self.records)

    @cached_property
    def _times(self) -> list[str]:
        """When each seed ended. A failure or a plan holds no time, so its file's time is used."""
        return [
            str(run.times.get("finished", "never")) if isinstance(run, Record) else _modified(path)
            for path, run in self.files.items()
        ]

    @property
    def first_run(self) -> str:
        """The time at which the first seed ended, or "never"."""
        return min(self._times, default="never")

    @property
    def last_run(self) -> str:
        """The time at which the last seed ended, or an empty string if that is unknown."""
        return max((time for time in self._times if time != "never"), default="")

    def seed_groups(self) -> list["ResultSet"]:
        """Divides the seeds into groups that may be averaged. There is nearly always just one group.

        Outdated seeds are separated from current ones. So are seeds that read different content from one file name.
        """
        records = [(path, run) for path, run in self.files.items() if isinstance(run, Record)]
        groups: list[tuple[dict[str, Any], dict[Path, Run]]] = []
        for path, record in sorted(records, key=lambda found: (found[1].marks.outdated, found[1].seed)):
            own = {"outdated": record.marks.outdated, **_reads(record)}
            for facts, files in groups:
                if all(facts.get(key, value) == value for key, value in own.items()):
                    facts |= own
                    files[path] = record
                    break
            else:
                groups.append((own, {path: record}))
        if len(groups) < 2:
            return [self]
        groups[0][1].update({path: run for path, run in self.files.items() if not isinstance(run, Record)})
        keys = dict.fromkeys(key for facts, _ in groups for key in facts)
        unlike = [key for key in keys if len({facts[key] for facts, _ in groups if key in facts}) > 1]
        results = []
        for number, (facts, files) in enumerate(groups, 1):
            result = ResultSet.of(self.identity if number == 1 else f"{self.identity}-{number}", files)
            result.apart = {key: facts[key] for key in unlike if key in facts}
            result.held_names = self.held_names
            results.append(result)
        return results


def _reads(record: Record) -> dict[str, Any]:
    reads: dict[str, Any] = {f"read {name}": Versioned(name, digest) for name, digest in record.reads.items()}
    if reads.pop(f"read {PROBE}", None):
        reads[PROBE] = record.reads[PROBE]
    return reads


def _epochs(record: Record) -> int:
    """Returns the number of epochs. A rescored seed has no val curve, so its setting is used."""
    return record.val_curve[-1].epoch if record.val_curve else record.settings.train.get("epochs", 0)


def _modified(path: Path) -> str:
    try:
        return datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds")
    except OSError:  # a running sweep has replaced it
        return "never"


def differences(results: Sequence[ResultSet]) -> list[str]:
    """Returns the keys of the conditions in which these experiments differ, without settings that have no effect."""
    if len(results) < 2:
        return []
    acting = set(differing([result._acting for result in results]))
    return [key for key in differing([result.conditions for result in results]) if key in acting]


def distinguishing(results: Sequence[ResultSet]) -> list[str]:
    """Returns the keys that give each of these experiments a different label. "id" is added if they do not suffice."""
    keys = differences(results)
    labels = {tuple(result.described(keys)) for result in results}
    return keys if len(labels) == len(results) else [*keys, "id"]


def labels(results: Iterable[ResultSet]) -> dict[ResultSet, str]:
    """Returns a label for each experiment that sets it apart from the others of its method and dataset."""
    found: dict[ResultSet, str] = {}
    for group in grouped(results, lambda result: (result.run.dataset, result.method)).values():
        keys = distinguishing(group)
        found |= {result: ", ".join(result.described(keys)) for result in group}
    return found


def title(run: Run) -> str:
    """Returns a title for messages, such as "compcos (big) on shapes"."""
    variant = f" ({run.variant})" if run.variant else ""
    return f"{run.method}{variant} on {run.dataset}"
