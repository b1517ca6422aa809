"""A split joined to the content of its images."""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from czsl_bench.data.images import DIM_IS_AMBIGUOUS, is_dim
from czsl_bench.data.labels import MOST_ATTRIBUTES
from czsl_bench.data.split import PARTS, MissingFiles, Split, padded
from czsl_bench.errors import UserError, count, some
from czsl_bench.files import content_key, digest


@dataclass(frozen=True)
class ImageSet:
    name: str
    paths: list[Path]
    keys: np.ndarray  # int64, from each file's content


@dataclass(frozen=True)
class Dataset:
    """Images are ordered by content, so neither a file's name nor the order of rows can change a figure."""

    name: str
    split: Split
    keys: np.ndarray
    k: Literal[1, 3, 5]  # checkpoints are chosen, and HM, Seen and so on are reported, at this k
    aliases: Mapping[str, str]
    keeps_standard: bool = False  # a published dataset goes by the standard figures, whatever its images' attributes

    @classmethod
    def from_split(cls, name: str, split: Split, k: Literal[1, 3, 5], aliases: Mapping[str, str]) -> "Dataset":
        keys = _read_files(split)
        order = np.lexsort((split.labels, keys, split.parts))
        return cls(name, split.take(order), keys[order], k, aliases)

    @cached_property
    def unseen_in_training(self) -> int:
        """The number of training images that also show an unseen pair of val or test."""
        others = self.other_pairs("train")
        unseen = self.split.unseen("closed", "val", "test")
        return 0 if others is None else int(np.isin(others, unseen).any(axis=1).sum())

    @cached_property
    def fingerprint(self) -> str:
        split = self.split
        lists = [split.pairs[part].tobytes() for part in PARTS]
        columns = [column.tobytes() for column in (self.keys, split.labels, split.parts)]
        return digest(split.attrs, split.objs, *lists, *columns, *self._also)

    @property
    def _also(self) -> list[bytes]:
        """What a column `also` adds to val's and test's rows."""
        others = [self.other_pairs(part) for part in PARTS[1:]] if self.split.also is not None else []
        return [each.tobytes() for each in others if each is not None]

    def other_pairs(self, part: str) -> np.ndarray | None:
        """[N, most]: the codes of each image's other true pairs, then -1. None if no image of the part has any."""
        return self._other_pairs[part]

    def other_indices(self, part: str) -> np.ndarray:
        """[N, most, 2]: the same as attributes and objects, then pairs of -1."""
        codes = np.full((len(self.split.rows(part)), 1), -1) if (found := self.other_pairs(part)) is None else found
        return np.where(codes[..., None] < 0, -1, np.stack(np.divmod(codes, len(self.split.objs)), axis=2))

    @cached_property
    def _other_pairs(self) -> dict[str, np.ndarray | None]:
        split, found = self.split, {}
        for part in PARTS:
            rows, true = split.rows(part), defaultdict[tuple[int, int], set[int]](set)
            attrs, objs = split.decode(split.labels[rows]).T.tolist() if len(rows) else ([], [])
            images = list(zip(self.keys[rows].tolist(), objs, strict=True))
            for row, image, attr in zip(rows, images, attrs, strict=True):
                true[image] |= {attr, *([] if split.also is None else split.also[row].tolist())} - {-1}
            if max(map(len, true.values()), default=0) > MOST_ATTRIBUTES + 1:
                raise UserError(
                    f"An image of {self.name} has more than {MOST_ATTRIBUTES} other attributes, which is the limit."
                )
            found[part] = padded(
                [
                    [other * len(split.objs) + image[1] for other in true[image] - {attr}]
                    for image, attr in zip(images, attrs, strict=True)
                ]
            )
        return found

    @property
    def has_other_pairs(self) -> bool:
        return any(self.other_pairs(part) is not None for part in PARTS[1:])

    @property
    def filtered(self) -> bool:
        """Whether it goes by the filtered figures."""
        return not self.keeps_standard and self.has_other_pairs

    def shots(self, most: int | str, seed: int) -> np.ndarray:
        """Which training images a seed gets: of each pair, the first `most` in an order that the seed draws."""
        import torch  # the commands that only read a dataset do without it

        from czsl_bench import draws

        rows = self.split.rows("train")
        if isinstance(most, str):
            return np.arange(len(rows))
        labels = self.split.labels[rows]
        order = np.lexsort((draws.subkeys(torch.tensor(self.keys[rows]), "shots", seed).numpy(), labels))
        place = np.arange(len(rows)) - np.searchsorted(labels[order], labels[order])
        return np.sort(order[place < most])

    def images(self, part: str) -> ImageSet:
        rows = self.split.rows(part)
        paths = [self.split.folder / image for image in self.split.images[rows]]
        return ImageSet(f"{self.name} {part}", paths, self.keys[rows])


def _read_files(split: Split) -> np.ndarray:
    """Returns each image's content key."""

    def read(image: str) -> tuple[int, bool] | None:
        path = split.folder / image
        try:
            return (content_key(content := path.read_bytes()), is_dim(content)) if path.is_file() else None
        except (OSError, ValueError):
            return None

    with ThreadPoolExecutor(8) as pool:
        batches = pool.map(lambda images: list(map(read, images)), np.array_split(split.images, 64))
        found = [facts for batch in batches for facts in batch]
    if missing := sorted({image for image, facts in zip(split.images, found, strict=True) if facts is None}):
        raise MissingFiles(
            f"{count(len(missing), 'image')} missing or unreadable under {split.folder}: {some(missing)}. "
            "Restore the files, or correct their rows."
        )
    keys, dim = np.array(found, dtype=np.int64).reshape(-1, 2).T
    if names := sorted(set(split.images[dim > 0])):
        raise UserError(
            f"In {split.folder}, each of these images has {DIM_IS_AMBIGUOUS.format('them')} They are: {some(names)}."
        )
    return keys
