"""What a method gets wrong over all its seeds: its worst pairs, and which names it takes for which."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from czsl_bench.records.stored_metrics import OTHER, Confusion, PairAccuracy

_WORST_PAIRS, _MISTAKES_OF_A_PAIR = 10, 3


@dataclass(frozen=True)
class Matrix:
    names: list[str]  # of the rows and the columns; one more column may hold all other names
    percent: np.ndarray  # of each true name's images


def pooled(seeds: Sequence[Confusion | None]) -> Matrix | None:
    """Over all seeds. None if any lacks its counts."""
    if not all(seeds):
        return None
    from sklearn.metrics import confusion_matrix  # slow to import

    counts = [(true, *taken) for seed in filter(None, seeds) for true, row in seed.items() for taken in row.items()]
    true, taken, images = map(np.array, zip(*counts, strict=True))
    names = sorted(set(true.tolist()))
    shares = confusion_matrix(true, taken, sample_weight=images, labels=[*names, OTHER], normalize="true")[:-1]
    return Matrix(names, 100 * (shares if OTHER in taken else shares[:, :-1]))


@dataclass(frozen=True)
class WorstPair:
    name: str
    seen: bool
    images: int
    errors: int  # over all seeds
    exact: bool  # or at least so many: a record lists only its seed's worst
    taken_for: list[str]


def worst_pairs(seeds: Sequence[Sequence[PairAccuracy]]) -> list[WorstPair]:
    listed = defaultdict(list)
    for pair in (pair for seed in seeds for pair in seed):
        listed[pair.attr, pair.obj].append(pair)
    # A seed that lists a pair without errors has listed all that have any.
    cut_short = [{(pair.attr, pair.obj) for pair in seed} for seed in seeds if all(pair.errors for pair in seed)]
    found = []
    for name, own in sorted(listed.items()):
        mistakes = Counter[str]()
        for other in (other for pair in own for other in pair.taken_for):
            mistakes[f"{other.attr} {other.obj}"] += other.images
        errors, exact = sum(pair.errors for pair in own), all(name in names for names in cut_short)
        commonest = [other for other, _ in mistakes.most_common(_MISTAKES_OF_A_PAIR)]
        found.append(WorstPair(" ".join(name), own[0].seen, own[0].images, errors, exact, commonest))
    return sorted((pair for pair in found if pair.errors), key=lambda pair: -pair.errors)[:_WORST_PAIRS]
