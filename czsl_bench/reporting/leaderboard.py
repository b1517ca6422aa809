"""Groups rows like with like, into rankings."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from czsl_bench.errors import UserError, suggestion
from czsl_bench.records.formats import Run
from czsl_bench.records.scanning import StoredRuns
from czsl_bench.records.selection import called
from czsl_bench.reporting.rows import (
    LAST_STAGE,
    READS,
    Row,
    as_typed,
    differing,
    grouped,
    in_order_of_use,
    methods_and_variants,
    rows_of,
    tell_apart,
)
from czsl_bench.reporting.where import kept_where

_LATER = {
    "resize": "the {}'s resize",
    "augment": "augmentation: {}",
    "normalize": "normalisation: {}",
    "shots": "shots: {}",
}


@dataclass(eq=False)
class Ranking:
    """The rows of one split and one protocol: best first, or in the order asked for."""

    dataset: str
    rows: list[Row]
    differences: list[str] = field(default_factory=list)  # from the dataset's other rankings

    @cached_property
    def run(self) -> Run:
        return self.rows[0].run

    @property
    def conditions(self) -> dict[str, Any]:
        return self.rows[0].conditions

    @property
    def kind(self) -> tuple[bool, bool, bool, int]:
        """In the order of a table's blocks."""
        return (
            self.run.marks.imported,
            self.conditions["test_time"],
            self.conditions["finetune"],
            READS.index(self.conditions["reads"]),
        )

    @property
    def world(self) -> str:
        return self.run.settings.protocol.world

    @property
    def headline(self) -> str:
        return f"test_{self.run.auc_key}"

    def auc_name(self, part: str) -> str:
        return f"{'Filtered ' + part if self.run.filtered else part.title()} AUC@{self.run.k}"

    def best_first(self) -> list[Row]:
        return sorted(self.rows, key=lambda row: (-row.seeds(self.headline).mean if row.records else 1, row.name))

    def phrases(self) -> dict[str, str]:
        """The protocol in words."""
        protocol = self.run.settings.protocol
        if self.run.marks.imported:
            return {"world": f"{protocol.world} world", "backbone": "scores from other programs"}
        precision = " in bfloat16" if protocol.backbone_precision == "bf16" else ""
        stated = protocol.model_dump()
        reads = {} if self.conditions["reads"] == LAST_STAGE else {"reads": f"reading {self.conditions['reads']}"}
        return {
            "world": f"{protocol.world} world",
            "backbone": ("fine-tuned " if self.conditions["finetune"] else "") + protocol.backbone + precision,
            "image_size": f"{protocol.image_size} px",
            "views": {"0": "no augmentation", "1": "1 view"}.get(str(protocol.views), f"{protocol.views} views"),
            **{key: wording.format(stated[key]) for key, wording in _LATER.items() if key in self.conditions},
            "words": f"words: {' + '.join(protocol.words)}",
            **({"filtered": "several true attributes"} if self.run.filtered else {}),
            **reads,
            **({"test_time": "adapted at test time"} if self.conditions["test_time"] else {}),
        }

    def protocol(self) -> str:
        return ", ".join(self.phrases().values())


@dataclass
class Leaderboard:
    rankings: list[Ranking]
    problems: list[str]
    asked: dict[str, int] = field(default_factory=dict)  # each row's place in the order that the user gave

    @classmethod
    def read(
        cls,
        runs: Path,
        dataset: str | Sequence[str] | None = None,
        methods: Sequence[str] = (),
        identities: Collection[str] | None = None,
        where: Sequence[str] = (),
        more: Sequence[Path] = (),
    ) -> "Leaderboard":
        """`methods` may also hold variants and ids. `more` are other folders of runs."""
        stored, datasets = StoredRuns.read(runs, *more), [dataset] if isinstance(dataset, str) else list(dataset or ())
        rows = rows_of(stored)
        for namesakes in grouped(rows, lambda row: (row.run.method, _protocol(row))).values():
            for row in namesakes:
                row.namesakes = len(namesakes)
        rows = [row for row in rows if identities is None or row.run.identity() in identities]
        if not rows:
            found = "".join(f"{problem}\n" for problem in stored.problems)
            raise UserError(
                f"{found}There are no runs under {runs}. Make some with `czsl-bench run`, or set paths.runs."
            )
        rows = kept_where(rows, where)
        names = _dataset_names(rows, datasets)
        rows = [row for row in rows if (row.run.content.split, row.run.k) in names]
        groups = list(grouped(rows, _protocol).values())
        asked = _asked_order(groups, methods)
        groups = [[row for row in group if not methods or row.identity in asked] for group in groups]
        rankings = []
        for group in groups:
            tell_apart(group)
            for alike in grouped(group, lambda row: row.conditions["reads"]).values():
                rankings.append(ranking := Ranking(names[alike[0].run.content.split, alike[0].run.k], alike))
                ranking.rows = sorted(ranking.best_first(), key=lambda row: asked.get(row.identity, 0))
        rankings.sort(
            key=lambda ranking: (
                datasets.index(ranking.dataset) if datasets else ranking.dataset,
                ranking.kind,
                ranking.protocol(),
                json.dumps(ranking.run.conditions()),
            )
        )
        for peers in grouped(rankings, lambda ranking: (ranking.dataset, ranking.run.marks.imported)).values():
            for key in differing([peer.conditions for peer in peers]):
                for ranking in peers:
                    ranking.differences.append(_condition(key, ranking, peers))
        return cls(rankings, stored.problems, asked)

    @property
    def rows(self) -> list[Row]:
        return [row for ranking in self.rankings for row in ranking.rows]


def _protocol(row: Row) -> str:
    """With the split. A row whose own tower was fine-tuned is grouped with those that the protocol fine-tuned."""
    return json.dumps({**row.conditions, "reads": None}, sort_keys=True)


def _dataset_names(rows: Sequence[Row], wanted: Sequence[str]) -> dict[tuple[str, int], str]:
    """For each wanted split and k. One split may have gone by several names; they are all the same dataset."""
    aliases = {
        key: {row.run.dataset for row in own}
        for key, own in grouped(rows, lambda row: (row.run.content.split, int(row.run.k))).items()
    }
    known = {row.run.dataset for row in rows}
    for name in wanted:
        if name not in known:
            raise UserError(f"There are no runs on '{name}'. {suggestion(name, known)}")
    if not wanted:
        return {key: min(own) for key, own in aliases.items()}
    return {key: name for name in reversed(wanted) for key, own in aliases.items() if name in own}


def _asked_order(groups: Sequence[list[Row]], methods: Sequence[str]) -> dict[str, int]:
    for group in groups if methods else ():
        tell_apart(group)
    rows, places = [row for group in groups for row in group], dict[str, int]()
    for place, wanted in enumerate(methods):
        if not (found := called(rows, wanted)):
            raise UserError(f"There are no runs of '{wanted}'. {suggestion(wanted, methods_and_variants(rows))}")
        places = dict.fromkeys((row.identity for row in found), place) | places
    return places


def _condition(key: str, ranking: Ranking, peers: Sequence[Ranking]) -> str:
    """Three conditions are digests. They go by their names, and by a number where one name has had several."""
    if key not in ("split", "backbone", "words"):
        return f"{key}={as_typed(ranking.conditions.get(key, 'default'))}"

    def name(run: Run) -> str:
        protocol = run.settings.protocol
        return {"split": "split", "backbone": f"backbone={protocol.backbone}"}.get(
            key, f"words={'+'.join(protocol.words)}"
        )

    namesakes = [row for peer in peers if name(peer.run) == name(ranking.run) for row in peer.rows]
    numbers = in_order_of_use(namesakes, lambda row: getattr(row.run.content, key))
    number = f" (version {numbers[getattr(ranking.run.content, key)]} of {len(numbers)})" if len(numbers) > 1 else ""
    return name(ranking.run) + number
