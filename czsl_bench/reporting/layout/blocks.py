"""Joins rankings on several datasets into a table's blocks, and their experiments into its rows."""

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
    keys: list[str]  # the conditions that tell it from the method's other entries
    results: dict[str, ResultSet] = field(default_factory=dict)  # by dataset
    across: list[str] = field(default_factory=list)  # the conditions that tell it from an entry on other datasets

    @property
    def first(self) -> ResultSet:
        return next(iter(self.results.values()))

    def name(self, title: Callable[[str], str], shown: Sequence[str] = ()) -> str:
        """Its name, without the settings that are `shown` in columns."""
        keys = self.across if self.variant else [*self.keys, *self.across]
        return named(self.first, title(self.first.method), [key for key in keys if key not in shown], self.variant)


def conflicts(one: ResultSet, other: ResultSet) -> list[str]:
    """How a method's experiments on two datasets differ, beyond what their presets explain."""
    unlike = differences([one, other])
    settings = [key for key in unlike if key.startswith(("train.", "method."))]
    if one.marks.changed is None or other.marks.changed is None:  # their records do not say what the user set
        same_preset = one.run.settings.preset == other.run.settings.preset
        keys = settings if same_preset and not (one.marks.tuned or other.marks.tuned) else []
    else:
        keys = [key for key in settings if key in (*one.marks.changed, *other.marks.changed)]
    if "source" in unlike and (not one.run.content.code or one.run.content.code != other.run.content.code):
        keys.append("source")
    has_versions = one.run.format == other.run.format > 1 or min(one.run.format, other.run.format) > 2
    if "version" in unlike and (one.marks.outdated != other.marks.outdated or has_versions):
        keys.append("version")
    return keys


def _tell_apart(namesakes: Sequence[Entry]) -> None:
    """An entry with its presets' values keeps the bare name."""
    for entry, other in permutations(namesakes, 2):
        for result, rival in product(entry.results.values(), other.results.values()):
            its_own = None if result.marks.changed is None else (*result.marks.changed, "source", "version")
            keys = [key for key in conflicts(result, rival) if its_own is None or key in its_own]
            entry.across += [key for key in keys if key not in (*entry.keys, *entry.across)]


def entries(rankings: Sequence[Ranking], board: Leaderboard) -> list[Entry]:
    """Settings differ between datasets anyway, so experiments are matched by what sets them apart on one dataset."""
    keys: dict[str, dict[str, None]] = {}
    for ranking in rankings:
        unnamed = (result for result in ranking.results if not board.labels[result].variant)
        for method, results in grouped(unnamed, lambda result: result.method).items():
            keys.setdefault(method, {}).update(dict.fromkeys(distinguishing(results)))
    found, standing = dict[tuple[str, ...], list[Entry]](), dict[ResultSet, float]()
    for ranking in rankings:
        for place, result in enumerate(ranking.results):
            variant, own = board.labels[result].variant, list(keys.get(result.method, ()))
            namesakes = found.setdefault((result.method, variant, *result.described([] if variant else own)), [])
            free = (entry for entry in namesakes if ranking.dataset not in entry.results)
            entry = next((x for x in free if not any(conflicts(result, y) for y in x.results.values())), None)
            if entry is None:
                namesakes.append(entry := Entry(variant, own))
            entry.results[ranking.dataset] = result
            standing[result] = (place + 0.5) / len(ranking.results)
    for namesakes in found.values():
        _tell_apart(namesakes)
    by_standing = sorted(
        chain(*found.values()), key=lambda entry: fmean(map(standing.__getitem__, entry.results.values()))
    )
    by_method = grouped(by_standing, lambda entry: entry.first.method)
    return sorted(chain(*by_method.values()), key=lambda entry: board.asked.get(entry.first, 0))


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
    """From rankings of one kind and world: a block for each protocol, with at most one ranking for a dataset."""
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


def joined(rankings: Sequence[Ranking]) -> dict[str, list[Ranking]]:
    """Blocks by their labels, which give no more of the protocol than tells them apart."""
    kinds, labelled = grouped(rankings, lambda each: (each.kind, each.world)), dict[str, list[Ranking]]()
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
    groups = grouped(block, Ranking.description)
    parts = [f"{text} on {', '.join(title(ranking.dataset) for ranking in own)}" for text, own in groups.items()]
    return block[0].description() if len(groups) == 1 else "; ".join(parts)


def contrast(block: Sequence[Ranking], first: Sequence[Ranking]) -> str:
    """What a block does not share with the table's first."""
    if block[0].run.marks.imported:
        return "; their backbone, training and model selection are unknown"
    couples = [(a, b) for a in block for b in first if a.dataset == b.dataset]
    keys = dict.fromkeys(key for a, b in couples for key in differing([a.protocol, b.protocol]))
    names = [_CONDITIONS.get(key, key.replace("_", " ")) for key in keys]
    return f"; it differs from the first block in {', '.join(names)}" if names else ""
