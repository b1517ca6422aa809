"""A dataset's labels: its vocabulary, its pair lists, and the split (train, val or test) of each image."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from czsl_bench.errors import UserError
from czsl_bench.files import digest

SPLITS = ("train", "val", "test")
GROUPS = ("seen_pair", "unseen_pair", "new_attr", "new_obj", "new_both")
NamedPair = tuple[str, str]


class MissingFiles(UserError):
    """A dataset lacks files, which `data fetch` may be able to add."""


@dataclass(frozen=True)
class Split:
    """The division of a dataset's images and pairs into train, val and test.

    A pair is stored as its code, attribute * len(objs) + object, so a set of pairs is a sorted integer array.
    """

    attrs: tuple[str, ...]
    objs: tuple[str, ...]
    pairs: Mapping[str, np.ndarray]  # the pair lists of train, val and test
    folder: Path
    images: np.ndarray  # file names, relative to the folder
    labels: np.ndarray  # each image's pair
    split_indices: np.ndarray  # each image's index in SPLITS
    also: np.ndarray | None = None  # [images, K]: each image's other true attributes, padded with -1
    listed_as: np.ndarray | None = None  # each image's name in the metadata, which may differ from its file's name

    @classmethod
    def from_names(
        cls,
        folder: Path,
        images: Sequence[str],
        labels: Sequence[NamedPair],
        split_indices: Sequence[int],
        pairs: Mapping[str, Iterable[NamedPair]],
    ) -> "Split":
        """Builds a Split from pairs of names. The vocabulary is the sorted names in `pairs`."""
        listed = {pair for split_name in SPLITS for pair in pairs[split_name]}
        attrs = {name: index for index, name in enumerate(sorted({attr for attr, _ in listed}))}
        objs = {name: index for index, name in enumerate(sorted({obj for _, obj in listed}))}
        code = {(attr, obj): attrs[attr] * len(objs) + objs[obj] for attr, obj in listed}
        return cls(
            tuple(attrs),
            tuple(objs),
            {
                split_name: np.unique(np.array([code[pair] for pair in pairs[split_name]], dtype=np.int64))
                for split_name in SPLITS
            },
            folder,
            np.array(images, dtype=object),
            np.array([code[pair] for pair in labels], dtype=np.int64),
            np.array(split_indices, dtype=np.int8),
        )

    @property
    def seen(self) -> np.ndarray:
        """The codes of the training pairs."""
        return self.pairs["train"]

    def rows(self, split_name: str) -> np.ndarray:
        """Returns the indices of the images of train, val or test."""
        return np.flatnonzero(self.split_indices == SPLITS.index(split_name))

    def take(self, rows: np.ndarray) -> "Split":
        """Returns a copy that has only these images, in this order."""
        also = None if self.also is None else self.also[rows]
        listed_as = None if self.listed_as is None else self.listed_as[rows]
        return dataclasses.replace(
            self,
            images=self.images[rows],
            labels=self.labels[rows],
            split_indices=self.split_indices[rows],
            also=also,
            listed_as=listed_as,
        )

    @cached_property
    def digests(self) -> dict[str, str]:
        """Digests of the pair lists, and of the images' names, labels and splits. They ignore pixels and row order."""
        names = self.images if self.listed_as is None else self.listed_as
        # The released scripts turn the spaces in folder names into underscores.
        names_with_underscores = (name.replace(" ", "_") for name in names)
        rows = sorted(zip(names_with_underscores, self.labels.tolist(), self.split_indices.tolist(), strict=True))
        return {
            "pairs": digest(self.attrs, self.objs, [self.pairs[split_name].tolist() for split_name in SPLITS]),
            "images": digest(self.attrs, self.objs, rows),
        }

    def unseen(self, world: str, *split_names: str) -> np.ndarray:
        """Returns the codes of the candidate pairs of these splits that are not training pairs."""
        if world == "open":
            return np.setdiff1d(np.arange(len(self.attrs) * len(self.objs)), self.seen)
        return np.setdiff1d(np.concatenate([self.pairs[split_name] for split_name in split_names]), self.seen)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Converts [P] codes to [P, 2] attribute and object indices."""
        return np.stack(np.divmod(codes, len(self.objs)), axis=1)

    def names(self, codes: np.ndarray) -> list[NamedPair]:
        """Returns the attribute and object names of these codes."""
        return [(self.attrs[attr], self.objs[obj]) for attr, obj in self.decode(codes)]

    def groups(self, codes: np.ndarray, split_name: str, world: str = "closed") -> np.ndarray:
        """Returns each pair's index in GROUPS, or -1 if the pair is not a candidate in this split."""
        listed = np.isin(codes, self.seen) | np.isin(codes, self.unseen(world, split_name))
        return np.where(listed, group_of(self.decode(codes), self.decode(self.seen)), -1)

    def new_share(self, *split_names: str) -> float:
        """Returns the fraction of these splits' images whose attribute or object is in no training pair."""
        labels = self.labels[np.concatenate([self.rows(split_name) for split_name in split_names])]
        return float(np.mean(group_of(self.decode(labels), self.decode(self.seen)) >= GROUPS.index("new_attr")))

    def counts(self) -> dict[str, int]:
        """Returns the numbers of attributes, objects, pairs and images, under the keys that cards use."""
        counts = {"attrs": len(self.attrs), "objs": len(self.objs), "images": len(self.images)}
        for split_name in SPLITS:
            counts[f"{split_name}_pairs"] = len(self.pairs[split_name])
            if split_name != "train":
                counts[f"{split_name}_unseen_pairs"] = len(self.unseen("closed", split_name))
                counts[f"{split_name}_seen_pairs"] = len(self.pairs[split_name]) - counts[f"{split_name}_unseen_pairs"]
            counts[f"{split_name}_images"] = len(self.rows(split_name))
        new = [
            len(names) - len(np.unique(side))
            for names, side in zip((self.attrs, self.objs), self.decode(self.seen).T, strict=True)
        ]
        if any(new):
            counts |= dict(zip(("new_attrs", "new_objs"), new, strict=True))
            for split_name in SPLITS[1:]:
                found = np.bincount(
                    group_of(self.decode(self.labels[self.rows(split_name)]), self.decode(self.seen)),
                    minlength=len(GROUPS),
                )
                counts |= {
                    f"{split_name}_{group}_images": int(images) for group, images in zip(GROUPS, found, strict=True)
                }
        return counts


def group_of(pairs: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Returns the index in GROUPS of each of [N, 2] pairs, given the [S, 2] training pairs."""
    new_attr, new_obj = (~np.isin(pairs[:, side], seen[:, side]) for side in (0, 1))
    unseen = ~np.isin(pairs @ [1 << 31, 1], seen @ [1 << 31, 1])
    # The first true condition wins. They are in the reverse order of GROUPS.
    return np.select([new_attr & new_obj, new_obj, new_attr, unseen], [4, 3, 2, 1], default=0)


def padded(rows: Sequence[Iterable[int]]) -> np.ndarray | None:
    """Returns the rows as one array, each sorted and padded with -1. Returns None if all rows are empty."""
    lists = [sorted(row) for row in rows]
    most = max(map(len, lists), default=0)
    return np.array([row + [-1] * (most - len(row)) for row in lists], dtype=np.int64) if most else None
