"""A split joined to the content of its images."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from czsl_bench.data.images import is_dim
from czsl_bench.data.split import PARTS, MissingFiles, Split
from czsl_bench.errors import count, some
from czsl_bench.files import content_key, digest


@dataclass(frozen=True)
class ImageSet:
    name: str
    paths: list[Path]
    keys: np.ndarray  # int64, from each file's content
    reading: tuple[str, ...] = ()  # as Dataset's


@dataclass(frozen=True)
class Dataset:
    """Images are ordered by content, so neither a file's name nor the order of rows can change a figure."""

    name: str
    split: Split
    keys: np.ndarray
    k: Literal[1, 3, 5]  # checkpoints are chosen, and HM, Seen and so on are reported, at this k
    aliases: Mapping[str, str]
    dim: tuple[str, ...] = ()  # the 16-bit images that come out black

    @classmethod
    def from_split(cls, name: str, split: Split, k: Literal[1, 3, 5], aliases: Mapping[str, str]) -> "Dataset":
        keys, dim = _read_files(split)
        order = np.lexsort((split.labels, keys, split.parts))
        return cls(name, split.take(order), keys[order], k, aliases, dim)

    @property
    def reading(self) -> tuple[str, ...]:
        """Enters fingerprints and banks' keys, as those without it have dim images brightened."""
        return ("white is 65535",) if self.dim else ()

    @cached_property
    def fingerprint(self) -> str:
        split = self.split
        lists = [split.pairs[part].tobytes() for part in PARTS]
        columns = [column.tobytes() for column in (self.keys, split.labels, split.parts)]
        return digest(split.attrs, split.objs, *lists, *columns, *self.reading)

    def images(self, part: str) -> ImageSet:
        rows = self.split.rows(part)
        paths = [self.split.folder / image for image in self.split.images[rows]]
        return ImageSet(f"{self.name} {part}", paths, self.keys[rows], self.reading)


def _read_files(split: Split) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each image's content key, and the names of the dim ones."""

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
    return keys, tuple(sorted(set(split.images[dim > 0])))
