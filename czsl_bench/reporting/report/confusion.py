"""Summarises an experiment's errors over all its seeds: the worst pairs and the confusion matrices."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from czsl_bench.records.stored_metrics import OTHER, Confusion, PairAccuracy

_WORST_PAIRS = 10
_MISTAKES_PER_PAIR = 3


@dataclass(frozen=True)
class Matrix:
    """A confusion matrix of attributes or of objects. Rows are true names, and columns are predicted names."""

    names: list[str]  # of the rows and the columns; one more column may hold all other names
    percent: np.ndarray  # of each true name's images


def pooled(seeds: Sequence[Confusion | None]) -> Matrix | None:
    """Returns the confusion matrix over all seeds, or None if a seed lacks its counts."""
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
    """A pair with many errors, and the pairs that were most often predicted for it."""

    name: str
    seen: bool
    images: int
    errors: int  # over all seeds
    exact: bool  # if False, `errors` is a lower bound, because a record lists only its seed's worst pairs
    taken_for: list[str]


def worst_pairs(seeds: Sequence[Sequence[PairAccuracy]]) -> list[WorstPair]:
    """Returns the pairs with the most errors over all seeds, worst first."""
    listed = defaultdict(list)
    for pair in (pair for seed in seeds for pair in seed):
        listed[pair.attr, pair.obj].append(pair)
    # A seed that lists a pair without errors has listed all that have any.
    truncated_lists = [{(pair.attr, pair.obj) for pair in seed} for seed in seeds if all(pair.errors for pair in seed)]
    found = []
    for name, own in sorted(listed.items()):
        mistakes = Counter[str]()
        for other in (other for pair in own for other in pair.taken_for):
            mistakes[f"{other.attr} {other.obj}"] += other.images
        errors = sum(pair.errors for pair in own)
        exact = all(name in names for names in truncated_lists)
        commonest = [other for other, _ in mistakes.most_common(_MISTAKES_PER_PAIR)]
        found.append(WorstPair(" ".join(name), own[0].seen, own[0].images, errors, exact, commonest))
    return sorted((pair for pair in found if pair.errors), key=lambda pair: -pair.errors)[:_WORST_PAIRS]
