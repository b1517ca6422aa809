"""Joins rankings on several datasets into a table's blocks, and their rows into its lines."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, permutations, product
from statistics import fmean

from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.rows import Row, differing, grouped, unlike_choices

_CONDITIONS = {
    "backbone_precision": "backbone's precision",
    "test_time": "test-time adaptation",
    "augment": "augmentation",
    "normalize": "normalisation",
    "finetune": "fine-tuning",
    "words": "word vectors",
    "reads": "what its rows read",
}


@dataclass
class Entry:
    """A method with one set of settings, on each dataset that has it."""

    keys: list[str]  # the choices that tell it from the method's other entries
    rows: dict[str, Row] = field(default_factory=dict)
    across: list[str] = field(default_factory=list)  # those that tell it from an entry on other datasets

    @property
    def first(self) -> Row:
        return next(iter(self.rows.values()))

    def identity(self, dataset: str) -> str | None:
        return self.rows[dataset].identity if dataset in self.rows else None

    def name(self, title: Callable[[str], str], shown: Sequence[str] = ()) -> str:
        """Without the settings that are `shown` in columns."""
        keys = self.across if self.first.variant else [*self.keys, *self.across]
        return self.first.named(
            title(self.first.run.method), [key for key in keys if key not in shown], self.first.variant
        )


def _conflicts(row: Row, other: Row) -> list[str]:
    """How rows of a method on two datasets differ, beyond what their presets explain."""
    unlike = unlike_choices([row, other])
    if row.marks.changed is None or other.marks.changed is None:  # their records do not say what the user set
        same_preset = row.run.settings.preset == other.run.settings.preset and not (
            row.marks.tuned or other.marks.tuned
        )
        keys = [key for key in unlike if same_preset and key.startswith(("train.", "method."))]
    else:
        keys = [key for key in unlike if key in (*row.marks.changed, *other.marks.changed)]
    if "source" in unlike and (not row.run.content.code or row.run.content.code != other.run.content.code):
        keys.append("source")
    if "version" in unlike and (row.marks.outdated != other.marks.outdated or row.run.format == other.run.format > 1):
        keys.append("version")
    return keys


def _tell_apart(namesakes: Sequence[Entry]) -> None:
    """An entry with its presets' values keeps the bare name."""
    for entry, other in permutations(namesakes, 2):
        for row, rival in product(entry.rows.values(), other.rows.values()):
            its_own = None if row.marks.changed is None else (*row.marks.changed, "source", "version")
            keys = [key for key in _conflicts(row, rival) if its_own is None or key in its_own]
            entry.across += [key for key in keys if key not in (*entry.keys, *entry.across)]


def entries(rankings: Sequence[Ranking], asked: dict[str, int]) -> list[Entry]:
    """Settings differ between datasets anyway, so rows are matched by what sets them apart on any one dataset."""
    keys: dict[str, dict[str, None]] = {}
    for ranking in rankings:
        for method, rows in grouped((r for r in ranking.rows if not r.variant), lambda row: row.run.method).items():
            if len(rows) > 1:
                keys.setdefault(method, {}).update(dict.fromkeys(unlike_choices(rows) or ["id"]))
    found, standing = dict[tuple[str, str], list[Entry]](), dict[Row, float]()
    for ranking in rankings:
        for place, row in enumerate(ranking.rows):
            own = list(keys.get(row.run.method, ()))
            namesakes = found.setdefault((row.run.method, row.variant or row.named("", own)), [])
            for entry in namesakes:
                if ranking.dataset not in entry.rows and not any(_conflicts(row, x) for x in entry.rows.values()):
                    break
            else:
                namesakes.append(entry := Entry(own))
            entry.rows[ranking.dataset] = row
            standing[row] = (place + 0.5) / len(ranking.rows)
    for namesakes in found.values():
        _tell_apart(namesakes)
    return sorted(
        chain(*found.values()),
        key=lambda entry: (asked.get(entry.first.identity, 0), fmean(standing[row] for row in entry.rows.values())),
    )


def _label(ranking: Ranking) -> list[str]:
    if ranking.run.marks.imported:
        return ["Imported scores"]
    backbone = "Fine-tuned backbone" if ranking.conditions["finetune"] else "Frozen backbone"
    return [backbone, *(text for key, text in ranking.phrases().items() if key in ("reads", "test_time"))]


def _blocks(alike: Sequence[Ranking]) -> list[list[Ranking]]:
    """From rankings of one kind and world: a block for each protocol, with at most one ranking for a dataset."""
    rankings = Counter(ranking.dataset for ranking in alike)
    blocks = [
        part
        for block in grouped(alike, Ranking.protocol).values()
        for part in (
            grouped(block, lambda ranking: tuple(ranking.differences)).values()
            if len({ranking.dataset for ranking in block}) < len(block)
            else [block]
        )
    ]
    blocks.sort(key=lambda block: -sum(len(ranking.rows) for ranking in block))
    # Datasets that have only one protocol need no block of their own for it.
    lone = [block for block in blocks if all(rankings[ranking.dataset] == 1 for ranking in block)]
    first, *rest = [block for block in blocks if block not in lone] or [[]]
    return [sorted(chain(first, *lone), key=alike.index), *rest]


def _phrases(block: Sequence[Ranking]) -> dict[str, str]:
    each = [ranking.phrases() for ranking in block]
    keys = dict.fromkeys(key for own in each for key in own)
    return {
        key: " / ".join(dict.fromkeys(own[key].removeprefix("fine-tuned ") for own in each if key in own))
        for key in keys
    }


def joined(rankings: Sequence[Ranking]) -> dict[str, list[Ranking]]:
    """Blocks by their labels, which give no more of the protocol than tells them apart."""
    kinds, labelled = grouped(rankings, lambda each: (each.kind, each.conditions["world"])), dict[str, list[Ranking]]()
    several_worlds = len({world for _, world in kinds}) > 1
    for kind, world in sorted(kinds):
        blocks = _blocks(kinds[kind, world])
        for block in blocks:
            parts, alike = _label(block[0]), list(map(_phrases, blocks))
            if several_worlds:
                parts.append(f"{world} world")
            for key, phrase in _phrases(block).items():
                if any(other.get(key) != phrase for other in alike):
                    parts.append(phrase)
                    alike = [other for other in alike if other.get(key) == phrase]
            label = ", ".join(parts)
            labelled[f"{label}, block {len(labelled) + 1}" if label in labelled else label] = block
    return labelled


def protocol_of(block: Sequence[Ranking], title: Callable[[str], str]) -> str:
    groups = grouped(block, Ranking.protocol)
    parts = [f"{text} on {', '.join(title(ranking.dataset) for ranking in own)}" for text, own in groups.items()]
    return block[0].protocol() if len(groups) == 1 else "; ".join(parts)


def contrast(block: Sequence[Ranking], first: Sequence[Ranking]) -> str:
    """What a block does not share with the table's first."""
    if block[0].run.marks.imported:
        return " Their backbone, training and model selection are unknown."
    couples = [(a, b) for a in block for b in first if a.dataset == b.dataset]
    keys = dict.fromkeys(key for a, b in couples for key in differing([a.conditions, b.conditions]))
    names = [_CONDITIONS.get(key, key.replace("_", " ")) for key in keys]
    return f" It differs from the first block in: {', '.join(names)}." if names else ""
