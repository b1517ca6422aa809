"""Merges rankings on several datasets into the blocks of a table, and their experiments into its rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, permutations, product
from statistics import fmean

from czsl_bench.records.conditions import differing
from czsl_bench.records.result_set import ResultSet, differences, distinguishing, grouped
from czsl_bench.reporting.labels import named
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking

_CONDITIONS = {
    "backbone_precision": "backbone's precision",
    "test_time": "test-time adaptation",
    "augment": "augmentation",
    "normalize": "normalisation",
    "finetune": "fine-tuning",
    "trained_elsewhere": "where the weights were trained",
    "words": "word vectors",
    "reads": "what is read from the backbone",
    "parent": "the protocol of the starting weights",
}


@dataclass(eq=False)
class Entry:
    """A row of a table: a method with one choice of settings, on each dataset that has it."""

    variant: str
    keys: list[str]  # the conditions in which it differs from the method's other entries
    results: dict[str, ResultSet] = field(default_factory=dict)  # by dataset
    across: list[str] = field(default_factory=list)  # the conditions that differ from an entry on other datasets

    @property
    def first(self) -> ResultSet:
        return next(iter(self.results.values()))

    def name(self, title: Callable[[str], str], shown: Sequence[str] = ()) -> str:
        """Returns the row's name, without the settings that are `shown` in columns."""
        keys = self.across if self.variant else [*self.keys, *self.across]
        return named(self.first, title(self.first.method), [key for key in keys if key not in shown], self.variant)


def conflicts(one: ResultSet, other: ResultSet) -> list[str]:
    """Returns the conditions in which a method's experiments on two datasets differ, beyond what presets explain."""
    differing_keys = differences([one, other])
    settings = [key for key in differing_keys if key.startswith(("train.", "method."))]
    if one.marks.changed is None or other.marks.changed is None:  # their records do not say what the user set
        same_preset = one.run.settings.preset == other.run.settings.preset
        keys = settings if same_preset and not (one.marks.tuned or other.marks.tuned) else []
    else:
        keys = [key for key in settings if key in (*one.marks.changed, *other.marks.changed)]
    if "source" in differing_keys and (not one.run.content.code or one.run.content.code != other.run.content.code):
        keys.append("source")
    has_versions = one.run.format == other.run.format > 1 or min(one.run.format, other.run.format) > 2
    if "version" in differing_keys and (one.marks.outdated != other.marks.outdated or has_versions):
        keys.append("version")
    return keys


def _tell_apart(same_name: Sequence[Entry]) -> None:
    """Adds conditions to entries that would have the same name. An entry that uses its presets keeps the plain name."""
    for entry, other in permutations(same_name, 2):
        for result, other_result in product(entry.results.values(), other.results.values()):
            changed = None if result.marks.changed is None else (*result.marks.changed, "source", "version")
            keys = [key for key in conflicts(result, other_result) if changed is None or key in changed]
            entry.across += [key for key in keys if key not in (*entry.keys, *entry.across)]


def entries(rankings: Sequence[Ranking], board: Leaderboard) -> list[Entry]:
    """Returns the rows of one block, in order.

    Settings usually differ between datasets, so experiments are matched across datasets by the conditions that
    distinguish them within a dataset.
    """
    keys: dict[str, dict[str, None]] = {}
    for ranking in rankings:
        unnamed = (result for result in ranking.results if not board.labels[result].variant)
        for method, results in grouped(unnamed, lambda result: result.method).items():
            keys.setdefault(method, {}).update(dict.fromkeys(distinguishing(results)))
    found: dict[tuple[str, ...], list[Entry]] = {}
    relative_rank: dict[ResultSet, float] = {}
    for ranking in rankings:
        for place, result in enumerate(ranking.results):
            variant = board.labels[result].variant
            own = list(keys.get(result.method, ()))
            same_name = found.setdefault((result.method, variant, *result.described([] if variant else own)), [])
            free = (entry for entry in same_name if ranking.dataset not in entry.results)
            entry = next((x for x in free if not any(conflicts(result, y) for y in x.results.values())), None)
            if entry is None:
                entry = Entry(variant, own)
                same_name.append(entry)
            entry.results[ranking.dataset] = result
            relative_rank[result] = (place + 0.5) / len(ranking.results)
    for same_name in found.values():
        _tell_apart(same_name)
    by_rank = sorted(
        chain(*found.values()), key=lambda entry: fmean(relative_rank[result] for result in entry.results.values())
    )
    by_method = grouped(by_rank, lambda entry: entry.first.method)
    return sorted(chain(*by_method.values()), key=lambda entry: board.user_order.get(entry.first, 0))


def _label(ranking: Ranking) -> list[str]:
    if ranking.run.marks.imported:
        return ["Imported scores"]
    backbone = "Fine-tuned backbone" if ranking.protocol["finetune"] else "Frozen backbone"
    return [
        backbone,
        *(
            text
            for key, text in ranking.phrases.items()
            if key in ("reads", "test_time", "trained_elsewhere", "parent")
        ),
    ]


def _blocks(alike: Sequence[Ranking]) -> list[list[Ranking]]:
    """Groups rankings of one kind and world into a block for each protocol, with at most one ranking per dataset."""
    rankings = Counter(ranking.dataset for ranking in alike)
    blocks = list(grouped(alike, Ranking.description).values())
    blocks.sort(key=lambda block: -sum(len(ranking.results) for ranking in block))
    # Datasets that have only one protocol need no block of their own for it.
    lone = [block for block in blocks if all(rankings[ranking.dataset] == 1 for ranking in block)]
    first, *rest = [block for block in blocks if block not in lone] or [[]]
    return [sorted(chain(first, *lone), key=alike.index), *rest]


def _phrases(block: Sequence[Ranking]) -> dict[str, str]:
    each = [ranking.phrases for ranking in block]
    keys = dict.fromkeys(key for own in each for key in own)
    return {
        key: " / ".join(dict.fromkeys(own[key].removeprefix("fine-tuned ") for own in each if key in own))
        for key in keys
    }


def labelled_blocks(rankings: Sequence[Ranking]) -> dict[str, list[Ranking]]:
    """Returns the blocks by their labels. A label names only as much of the protocol as distinguishes its block."""
    kinds = grouped(rankings, lambda each: (each.kind, each.world))
    labelled: dict[str, list[Ranking]] = {}
    several_worlds = len({world for _, world in kinds}) > 1
    for kind, world in sorted(kinds):
        blocks = _blocks(kinds[kind, world])
        for block in blocks:
            parts = _label(block[0])
            alike = list(map(_phrases, blocks))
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
    """Describes the protocol of a block, separately for each dataset if the datasets' protocols differ."""
    groups = grouped(block, Ranking.description)
    parts = [f"{text} on {', '.join(title(ranking.dataset) for ranking in own)}" for text, own in groups.items()]
    return block[0].description() if len(groups) == 1 else "; ".join(parts)


def contrast(block: Sequence[Ranking], first: Sequence[Ranking]) -> str:
    """Returns the end of a note, which says how a block differs from the table's first block."""
    if block[0].run.marks.imported:
        return "; their backbone, training and model selection are unknown"
    couples = [(a, b) for a in block for b in first if a.dataset == b.dataset]
    keys = dict.fromkeys(key for a, b in couples for key in differing([a.protocol, b.protocol]))
    names = [_CONDITIONS.get(key, key.replace("_", " ")) for key in keys]
    return f"; it differs from the first block in {', '.join(names)}" if names else ""
