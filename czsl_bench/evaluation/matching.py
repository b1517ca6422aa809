"""Checks another program's scores against a dataset, and keeps the candidates of its split and world."""

import logging
from collections import Counter
from collections.abc import Iterable

import numpy as np

from czsl_bench.data.csv_files import tidy
from czsl_bench.data.dataset import Dataset
from czsl_bench.data.file_names import portable_path
from czsl_bench.data.split import NamedPair, Split
from czsl_bench.errors import UserError, list_names
from czsl_bench.evaluation.labelling import Labelling
from czsl_bench.evaluation.summary import Summary

log = logging.getLogger(__name__)


class MatchedScores:
    """Matches the rows and columns of a score matrix to the images and candidates of a dataset's val or test split."""

    def __init__(self, source: str, labelling: Labelling, split: Split, split_name: str | None = None) -> None:
        """Error messages name `source`, a file or a function. If `split_name` is None, the labels decide the split."""
        self.source = source
        self.labelling = labelling
        self.split = split
        pairs = [(tidy(attr), tidy(obj)) for attr, obj in self.labelling.pairs.tolist()]
        self.columns = {pair: column for column, pair in enumerate(pairs)}
        if twice := [pair for column, pair in enumerate(pairs) if self.columns[pair] != column]:
            raise UserError(f"{source} lists {_named(twice)} in two spellings. Give each candidate one column.")
        marked_seen = {pair for pair, seen in zip(pairs, self.labelling.seen, strict=True) if seen}
        if marked_seen != set(split.names(split.seen)):
            raise UserError(
                f"{source}: the pairs marked as seen are not this dataset's training pairs. Check the split."
            )
        self.given = [pairs[label] for label in self.labelling.labels]
        val_labels = split.names(split.labels[split.rows("val")])
        if not split_name:
            split_name = "val" if Counter(self.given) == Counter(val_labels) else "test"
        self.split_name = split_name
        self.wanted = split.names(split.labels[split.rows(split_name)])
        given, wanted = Counter(self.given), Counter(self.wanted)
        if wrong := (given - wanted) + (wanted - given):
            raise UserError(
                f"{source} has {len(self.given):,} images and the {split_name} split has {len(self.wanted):,}; "
                f"their labels differ for {_named(wrong)}. Score exactly the {split_name} images."
            )

    @staticmethod
    def training_columns(pairs: np.ndarray, split: Split) -> np.ndarray:
        """Returns whether each of the [P, 2] pairs, given by their names, is a training pair."""
        training = set(split.names(split.seen))
        return np.array([tuple(map(tidy, pair)) in training for pair in pairs.astype(str).tolist()], dtype=bool)

    def lacks(self, world: str) -> list[NamedPair]:
        """Returns the unseen candidates of this world that have no column."""
        return [
            pair for pair in self.split.names(self.split.unseen(world, self.split_name)) if pair not in self.columns
        ]

    def summary(self, batches: Iterable[np.ndarray], world: str, others: np.ndarray | None) -> Summary:
        """Reduces the scores over the candidates of this world. `others` is in the order of the scores' rows."""
        counted = np.zeros(len(self.columns), dtype=bool)
        counted[self.candidate_columns(world)] = True
        return self.labelling.summary(batches, self.indices(), others, counted)

    def candidate_columns(self, world: str) -> np.ndarray:
        """Returns the columns of this world's candidates. Raises UserError if a candidate has no column."""
        if absent := self.lacks(world):
            raise UserError(
                f"{self.source} has no scores for {_named(absent)}, which the {world} world has among the "
                f"{self.split_name} candidates. Score those pairs too."
            )
        codes = np.union1d(self.split.seen, self.split.unseen(world, self.split_name))
        return np.array([self.columns[pair] for pair in self.split.names(codes)])

    def indices(self) -> np.ndarray:
        """Returns each column's attribute and object index in the dataset's vocabulary, or -1 for an unknown name."""
        attrs = {name: index for index, name in enumerate(self.split.attrs)}
        objs = {name: index for index, name in enumerate(self.split.objs)}
        return np.array([[attrs.get(attr, -1), objs.get(obj, -1)] for attr, obj in self.columns])

    def others(self, dataset: Dataset, order: np.ndarray | None) -> np.ndarray | None:
        """Returns the other true pairs of the image in each row, or None if they are not needed.

        They come from the dataset if `order` says which image each row is. Otherwise they come from the file's `also`,
        which must agree with the dataset.
        """
        if not dataset.has_other_pairs:
            return None
        ours = dataset.other_indices(self.split_name)
        if order is not None:
            return ours[np.argsort(order)]
        if self.labelling.also is None and (ours >= 0).any():
            if not dataset.filtered:
                return None
            raise UserError(
                f"Images of {dataset.name} have several true attributes, so {self.source} needs 'images' or 'also'."
            )
        indices = np.concatenate([self.indices(), [[-1, -1]]])
        columns = self.labelling.other_columns() if self.labelling.also is not None else None
        theirs = ours if columns is None else indices[columns]

        listed = set(map(tuple, indices.tolist()))

        def described(pairs: list[NamedPair], others: np.ndarray) -> Counter[object]:
            return Counter(
                (pair, frozenset(listed.intersection(map(tuple, own))) - {(-1, -1)})
                for pair, own in zip(pairs, others.tolist(), strict=True)
            )

        if described(self.given, theirs) != described(self.wanted, ours):
            raise UserError(
                f"{self.source}: 'also' does not give the other true pairs that {dataset.name} has. Correct it."
            )
        return np.where((theirs < 0).any(2, keepdims=True), -1, theirs)

    def order(self) -> np.ndarray | None:
        """Returns the file's row for each image of the split, or None if the file names none of those images."""
        if self.labelling.images is None:
            return None
        if self.labelling.images.shape != self.labelling.labels.shape:
            raise UserError(
                f"{self.source}: 'images' does not have one name for each label. Correct it or leave it out."
            )
        theirs = _paths(self.labelling.images)
        every = _paths(self.split.images)
        ours = [every[row] for row in self.split.rows(self.split_name)]
        # Another program may give paths relative to another folder, so only the ends of the paths are compared.
        for depth in range(min(max(map(len, theirs)), max(map(len, ours))), 0, -1):
            if {path[-depth:] for path in every}.isdisjoint(path[-depth:] for path in theirs):
                continue
            given = [(path[-depth:], pair) for path, pair in zip(theirs, self.given, strict=True)]
            wanted = [(path[-depth:], pair) for path, pair in zip(ours, self.wanted, strict=True)]
            if wrong := Counter(given) - Counter(wanted):
                examples = list_names((f"{'/'.join(path)} as {' '.join(pair)}" for path, pair in wrong), 3)
                raise UserError(
                    f"{self.source}: 'labels' and 'images' contradict the {self.split_name} split, which does not have "
                    f"{examples}. Check that scores, labels and images are in one order."
                )
            order = np.empty(len(ours), dtype=int)
            order[sorted(range(len(ours)), key=wanted.__getitem__)] = sorted(range(len(ours)), key=given.__getitem__)
            return order
        log.warning(
            f"{self.source}: 'images' names none of the dataset's files, so it cannot be checked or paired "
            "with the images of other experiments."
        )
        return None


def _named(pairs: Iterable[NamedPair]) -> str:
    return list_names(" ".join(pair) for pair in sorted(pairs))


def _paths(names: np.ndarray) -> list[tuple[str, ...]]:
    return [tuple(portable_path(name.replace("\\", "/")).split("/")) for name in names.tolist()]


def world_of(files: Iterable[MatchedScores], if_in_doubt: str) -> str:
    """Returns the world that the files name. If they name none, it is the open world if they score every pair.

    If the dataset's three splits together have every pair, a closed-world program also scores every pair. The result is
    then `if_in_doubt`.
    """
    files = list(files)
    named = {scores.labelling.world for scores in files if scores.labelling.world}
    if len(named) > 1:
        raise UserError("One score file is from the closed world and the other from the open one. Give --world closed.")
    if named:
        return named.pop()
    if any(scores.lacks("open") for scores in files):
        return "closed"
    split = files[0].split
    in_doubt = len(split.unseen("closed", "val", "test")) == len(split.unseen("open"))
    world = if_in_doubt if in_doubt else "open"
    other = "closed" if world == "open" else "open"
    log.info(f"The scores cover every pair, and are judged in the {world} world. --world {other} gives the other.")
    return world
