"""The names, pairs and word vectors from which a method's Task is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from czsl_bench.api import Needs, Task, TextEncoder
from czsl_bench.data.split import Split


@dataclass(frozen=True)
class Vocabulary:
    """The data from which a Task is made, for the closed or the open world. It is saved with a trained model."""

    attrs: tuple[str, ...]
    objs: tuple[str, ...]
    vectors: np.ndarray  # the word vectors of the attributes, followed by those of the objects
    seen: np.ndarray  # [S, 2]
    seen_counts: np.ndarray
    unseen: np.ndarray  # [H, 2], the unseen pairs of the closed world
    feature_dim: int
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, split: Split, vectors: np.ndarray, feature_dim: int) -> "Vocabulary":
        """Returns the vocabulary of a dataset's split."""
        counts = np.bincount(np.searchsorted(split.seen, split.labels[split.rows("train")]), minlength=len(split.seen))
        unseen = split.decode(split.unseen("closed", "val", "test"))
        return cls(split.attrs, split.objs, vectors, split.decode(split.seen), counts, unseen, feature_dim)

    def unseen_in(self, world: str) -> np.ndarray:
        """Returns the [H, 2] unseen pairs of the closed or the open world."""
        if world == "closed":
            return self.unseen
        unseen = np.ones((len(self.attrs), len(self.objs)), dtype=bool)
        unseen[self.seen[:, 0], self.seen[:, 1]] = False
        return np.argwhere(unseen)

    def task(self, world: Literal["closed", "open"], needs: Needs, text: TextEncoder | None, seed: int = 0) -> Task:
        """Returns the Task for a method. The unseen pairs are included only if the method asks for them."""
        return Task(
            self.attrs,
            self.objs,
            torch.tensor(self.vectors[: len(self.attrs)]),
            torch.tensor(self.vectors[len(self.attrs) :]),
            torch.tensor(self.seen),
            torch.tensor(self.seen_counts),
            world,
            torch.tensor(self.unseen_in(world)) if needs.heldout else None,
            self.feature_dim,
            text,
            dict(self.input_shapes),
            seed=seed,
        )
