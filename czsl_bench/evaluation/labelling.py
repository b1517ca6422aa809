"""Describes the rows and columns of a score matrix. The scores themselves may arrive later, batch by batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from czsl_bench.data.labels_csv import MOST_ATTRIBUTES
from czsl_bench.data.split import GROUPS, group_of, padded
from czsl_bench.errors import UserError
from czsl_bench.evaluation.metrics import group_accuracies, metrics
from czsl_bench.evaluation.reduction import Reducer
from czsl_bench.evaluation.summary import Summary

NOT_FINITE = "some values of 'scores' are NaN or infinite. To rule a pair out, give it a low finite score."
_SCORES_IN_A_BLOCK = 1 << 21
# For each array: its number of dimensions, its allowed dtype kinds, and a description of both for messages.
ARRAYS = {
    "scores": (2, "fiu", "numbers [images, candidates]"),
    "pairs": (2, "US", "text [candidates, 2]"),
    "seen": (1, "biu", "bool [candidates]"),
    "labels": (1, "iu", "integers [images]"),
}


def require_form(source: str, name: str, array: np.ndarray) -> None:
    """Raises UserError if an array has the wrong dtype or number of dimensions. The message starts with `source`."""
    dimensions, kinds, description = ARRAYS[name]
    if array.ndim != dimensions or array.dtype.kind not in kinds:
        raise UserError(f"{source}: '{name}' is {array.dtype} {list(array.shape)}. It must be {description}.")


def is_finite(scores: np.ndarray) -> bool:
    """Returns True if no score is NaN or infinite. It allocates no array of the size of `scores`."""
    return not scores.size or bool(np.isfinite([scores.min(), scores.max()]).all())


@dataclass(frozen=True)
class Labelling:
    """The arrays of a score file other than `scores`. docs/reference/scores.md describes them."""

    pairs: np.ndarray
    seen: np.ndarray
    labels: np.ndarray
    images: np.ndarray | None = None
    also: np.ndarray | None = None
    world: str | None = None

    @classmethod
    def checked(cls, source: str, arrays: Mapping[str, np.ndarray]) -> "Labelling":
        """Checks a user's arrays and returns their Labelling. Error messages name `source`, a file or a function."""
        for name in ("pairs", "seen", "labels"):
            require_form(source, name, arrays[name])
        if not np.isin(arrays["seen"], (0, 1)).all():
            raise UserError(f"{source}: 'seen' holds numbers other than 0 and 1. It must be bool [candidates].")
        try:
            pairs = _text(arrays["pairs"])
            images = _text(arrays["images"]) if "images" in arrays else None
        except UnicodeDecodeError:
            raise UserError(f"{source}: some names are bytes that are not UTF-8. Save text with dtype=str.") from None
        world = arrays["world"].tolist() if "world" in arrays else None
        if world not in (None, "closed", "open"):
            raise UserError(f"{source}: 'world' is neither 'closed' nor 'open'. Correct it or leave it out.")
        labelling = cls(pairs, arrays["seen"].astype(bool), arrays["labels"], images, arrays.get("also"), world)
        if fault := labelling._fault():
            raise UserError(f"{source}: {fault}")
        return labelling

    @property
    def shape(self) -> tuple[int, int]:
        """The shape that the scores must have."""
        return len(self.labels), len(self.pairs)

    def _fault(self) -> str | None:
        candidates = len(self.pairs)
        if self.pairs.shape[1] != 2 or len(self.seen) != candidates:
            return (
                f"the shapes disagree ('pairs' is {list(self.pairs.shape)} and 'seen' is {list(self.seen.shape)}). "
                "Give each candidate one attribute and one object in 'pairs', and one value in 'seen'."
            )
        if ((self.labels < 0) | (self.labels >= candidates)).any():
            return f"some 'labels' are outside 0 to {candidates - 1}. A label is a row of 'pairs', counted from 0."
        if self.also is not None and (self.also.shape != self.shape or self.also.dtype != bool):
            return f"'also' is {self.also.dtype} {list(self.also.shape)}. It must be bool [images, candidates]."
        if self.also is not None and self.also.sum(1).max(initial=0) > MOST_ATTRIBUTES + 1:
            return f"'also' gives an image more than {MOST_ATTRIBUTES} other true pairs, which is the limit."
        if len(set(map(tuple, self.pairs.tolist()))) < candidates:
            return "a pair is listed twice in 'pairs'. Give each candidate one column."
        if self.seen[self.labels].all() or not self.seen[self.labels].any():
            return "the metrics need images of both seen and unseen pairs. Check 'seen' and 'labels'."
        return None

    def metrics(self, summary: Summary) -> dict[str, float]:
        """Returns all metrics, with the filtered ones and the accuracies on new words where they apply."""
        groups = group_of(summary.pairs, self._indices()[self.seen])
        has_new_words = groups.max() >= GROUPS.index("new_attr")
        return metrics(summary) | (group_accuracies(summary.judged(True), groups) if has_new_words else {})

    def doubtful_candidates(self) -> int:
        """Returns the number of unseen candidates that have no image, and so may belong to another split.

        The result is 0 if the file names its world.
        """
        return 0 if self.world else len(np.setdiff1d(np.flatnonzero(~self.seen), self.labels))

    def _indices(self) -> np.ndarray:
        return np.stack([np.unique(names, return_inverse=True)[1] for names in self.pairs.T], axis=1)

    def other_columns(self) -> np.ndarray | None:
        """Returns the columns of each image's other true pairs, as an [images, most] array that is padded with -1.

        The columns come from `also`. Without `also`, they are the labels of the other rows that have the same image and
        object. The result is None if neither gives any.
        """
        if self.also is not None:
            found = padded(
                [set(np.flatnonzero(row).tolist()) - {label} for row, label in zip(self.also, self.labels, strict=True)]
            )
            return np.full((len(self.labels), 1), -1) if found is None else found
        if self.images is None or self.images.shape != self.labels.shape:
            return None
        rows = list(zip(self.images.tolist(), self.pairs[self.labels, 1].tolist(), strict=True))
        true = defaultdict(set)
        for image, label in zip(rows, self.labels.tolist(), strict=True):
            true[image].add(label)
        if max(map(len, true.values())) > MOST_ATTRIBUTES + 1:
            raise UserError(
                f"In 'images', one file name has over {MOST_ATTRIBUTES} attributes. Give each image its own name, "
                "or leave 'images' out."
            )
        return padded([true[image] - {label} for image, label in zip(rows, self.labels.tolist(), strict=True)])

    def summary(
        self,
        batches: Iterable[np.ndarray],
        indices: np.ndarray | None = None,
        others: np.ndarray | None = None,
        counted: np.ndarray | None = None,
    ) -> Summary:
        """Reduces the scores to a Summary. Only one batch is in memory at a time.

        Args:
            batches: Finite [some images, candidates] scores, in the order of `labels`.
            indices: [candidates, 2] attribute and object indices in some vocabulary. By default, in that of `pairs`.
            others: Each image's other true pairs, as a Reducer takes them. By default, those of `other_columns`.
            counted: Which columns are candidates. By default, all are.
        """
        indices = self._indices() if indices is None else indices
        if others is None and (own := self.other_columns()) is not None:
            others = np.where(own[..., None] < 0, -1, indices[own])
        reducer = Reducer(
            _tensor(indices[self.labels]), _tensor(self.seen[self.labels]), None if others is None else _tensor(others)
        )
        sides = []
        for seen in (True, False):
            is_on_side = (self.seen == seen) if counted is None else (self.seen == seen) & counted
            true_columns = np.where(is_on_side, is_on_side.cumsum() - 1, -1)[self.labels]
            if is_on_side.any():
                columns = _tensor(np.flatnonzero(is_on_side))
                sides.append((seen, columns, _tensor(indices[is_on_side]), _tensor(true_columns)))
        for rows, block in _blocks(batches):
            for seen, columns, pairs, true_columns in sides:
                reducer.add(rows, _take_columns(block, columns), pairs, seen, true_columns[rows])
        return reducer.summary()


def rows_in_a_block(candidates: int) -> int:
    """Returns how many rows of scores are reduced at a time."""
    return max(_SCORES_IN_A_BLOCK // max(candidates, 1), 1)


def _blocks(batches: Iterable[np.ndarray]) -> Iterator[tuple[slice, Tensor]]:
    done = 0
    for batch in batches:
        precision = np.float32 if batch.dtype in (np.float16, np.float32) else np.float64
        step = rows_in_a_block(batch.shape[1])
        for start in range(0, len(batch), step):
            block = np.require(batch[start : start + step], precision, ["C_CONTIGUOUS", "WRITEABLE"])
            yield slice(done, done + len(block)), torch.from_numpy(block)
            done += len(block)


def _take_columns(block: Tensor, columns: Tensor) -> Tensor:
    if columns[-1] - columns[0] + 1 == len(columns):  # adjacent columns need no copy
        return block[:, columns[0] : columns[-1] + 1]
    return block.gather(1, columns.expand(len(block), -1))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, device="cpu")  # the caller may have set another default device


def _text(names: np.ndarray) -> np.ndarray:
    return np.strings.decode(names, "utf-8") if names.dtype.kind == "S" else names.astype(str)
