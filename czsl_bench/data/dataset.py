"""A dataset: the labels of its images, and a key for each image's content."""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from czsl_bench.data.images import DIM_IS_AMBIGUOUS, is_dim
from czsl_bench.data.labels_csv import MOST_ATTRIBUTES
from czsl_bench.data.split import SPLITS, MissingFiles, Split, padded
from czsl_bench.errors import UserError, list_names, pluralize
from czsl_bench.files import content_key, digest


@dataclass(frozen=True)
class ImageSet:
    """The image files of one split, such as train."""

    name: str
    paths: list[Path]
    keys: np.ndarray  # int64, from each file's content


@dataclass(frozen=True)
class Dataset:
    """A dataset whose images are sorted by content, so that file names and row order cannot change a result."""

    name: str
    split: Split
    keys: np.ndarray
    k: Literal[1, 3, 5]  # checkpoints are chosen, and HM, Seen and so on are reported, at this k
    aliases: Mapping[str, str]
    # A published dataset uses the standard metrics even if an image has several attributes.
    keeps_standard: bool = False

    @classmethod
    def from_split(cls, name: str, split: Split, k: Literal[1, 3, 5], aliases: Mapping[str, str]) -> "Dataset":
        """Reads every image file, and returns the dataset."""
        keys = _read_files(split)
        order = np.lexsort((split.labels, keys, split.split_indices))
        return cls(name, split.take(order), keys[order], k, aliases)

    @cached_property
    def unseen_in_training(self) -> int:
        """The number of training images that also show an unseen pair of val or test."""
        others = self.other_pairs("train")
        unseen = self.split.unseen("closed", "val", "test")
        return 0 if others is None else int(np.isin(others, unseen).any(axis=1).sum())

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary, the pair lists, the labels and the images' content."""
        split = self.split
        lists = [split.pairs[split_name].tobytes() for split_name in SPLITS]
        columns = [column.tobytes() for column in (self.keys, split.labels, split.split_indices)]
        return digest(split.attrs, split.objs, *lists, *columns, *self._also)

    @property
    def _also(self) -> list[bytes]:
        """The other true pairs that an `also` column gives to val and test images, as bytes for the fingerprint."""
        others = [self.other_pairs(split_name) for split_name in SPLITS[1:]] if self.split.also is not None else []
        return [each.tobytes() for each in others if each is not None]

    def other_pairs(self, split_name: str) -> np.ndarray | None:
        """Returns the [N, K] codes of each image's other true pairs, padded with -1, or None if there are none."""
        return self._other_pairs[split_name]

    def other_indices(self, split_name: str) -> np.ndarray:
        """Returns `other_pairs` as [N, K, 2] attribute and object indices, padded with -1."""
        codes = self.other_pairs(split_name)
        if codes is None:
            codes = np.full((len(self.split.rows(split_name)), 1), -1)
        return np.where(codes[..., None] < 0, -1, np.stack(np.divmod(codes, len(self.split.objs)), axis=2))

    @cached_property
    def _other_pairs(self) -> dict[str, np.ndarray | None]:
        split = self.split
        found = {}
        for split_name in SPLITS:
            rows = split.rows(split_name)
            true = defaultdict[tuple[int, int], set[int]](set)  # the true attributes, by image key and object
            attrs, objs = split.decode(split.labels[rows]).T.tolist() if len(rows) else ([], [])
            images = list(zip(self.keys[rows].tolist(), objs, strict=True))
            for row, image, attr in zip(rows, images, attrs, strict=True):
                true[image] |= {attr, *([] if split.also is None else split.also[row].tolist())} - {-1}
            if max(map(len, true.values()), default=0) > MOST_ATTRIBUTES + 1:
                raise UserError(
                    f"An image of {self.name} has more than {MOST_ATTRIBUTES} other attributes, which is the limit."
                )
            found[split_name] = padded(
                [
                    [other * len(split.objs) + image[1] for other in true[image] - {attr}]
                    for image, attr in zip(images, attrs, strict=True)
                ]
            )
        return found

    @property
    def has_other_pairs(self) -> bool:
        """Whether any val or test image has more than one true pair."""
        return any(self.other_pairs(split_name) is not None for split_name in SPLITS[1:])

    @property
    def filtered(self) -> bool:
        """Whether the dataset uses the filtered metrics, which ignore an image's other true pairs."""
        return not self.keeps_standard and self.has_other_pairs

    def shots(self, most: int | str, seed: int) -> np.ndarray:
        """Returns the indices of a seed's training images: up to `most` of each pair, drawn by the seed."""
        import torch  # imported here, so that commands that only read a dataset start quickly

        from czsl_bench import draws

        rows = self.split.rows("train")
        if isinstance(most, str):
            return np.arange(len(rows))
        labels = self.split.labels[rows]
        order = np.lexsort((draws.subkeys(torch.tensor(self.keys[rows]), "shots", seed).numpy(), labels))
        place = np.arange(len(rows)) - np.searchsorted(labels[order], labels[order])
        return np.sort(order[place < most])

    def images(self, split_name: str) -> ImageSet:
        """Returns the image files of train, val or test."""
        rows = self.split.rows(split_name)
        paths = [self.split.folder / image for image in self.split.images[rows]]
        return ImageSet(f"{self.name} {split_name}", paths, self.keys[rows])


def _read_files(split: Split) -> np.ndarray:
    """Returns each image's content key."""

    def read(image: str) -> tuple[int, bool] | None:
        path = split.folder / image
        try:
            if not path.is_file():
                return None
            content = path.read_bytes()
            return content_key(content), is_dim(content)
        except (OSError, ValueError):
            return None

    with ThreadPoolExecutor(8) as pool:
        batches = pool.map(lambda images: list(map(read, images)), np.array_split(split.images, 64))
        found = [facts for batch in batches for facts in batch]
    if missing := sorted({image for image, facts in zip(split.images, found, strict=True) if facts is None}):
        raise MissingFiles(
            f"{pluralize(len(missing), 'image')} missing or unreadable under {split.folder}: {list_names(missing)}. "
            "Restore the files, or correct their rows."
        )
    keys, dim = np.array(found, dtype=np.int64).reshape(-1, 2).T
    if names := sorted(set(split.images[dim > 0])):
        raise UserError(
            f"In {split.folder}, each of these images has {DIM_IS_AMBIGUOUS.format('them')} They are: "
            f"{list_names(names)}."
        )
    return keys
