"""Score files: how other programs' scores come in, and ours go out."""

import zipfile
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from czsl_bench.data.labels import MOST_ATTRIBUTES
from czsl_bench.data.split import GROUPS, group_of, padded
from czsl_bench.errors import UserError, size
from czsl_bench.evaluation.metrics import group_accuracies, metrics
from czsl_bench.evaluation.reduction import Reducer
from czsl_bench.evaluation.summary import Summary
from czsl_bench.files import replacing

MAX_BYTES = 32_000_000_000
_SCORES_IN_A_BLOCK = 1 << 21
_LAYOUT = {
    "scores": (2, "fiu", "numbers [images, candidates]"),
    "pairs": (2, "US", "text [candidates, 2]"),
    "seen": (1, "biu", "bool [candidates]"),
    "labels": (1, "iu", "integers [images]"),
}


@dataclass(frozen=True)
class ScoreFile:
    scores: np.ndarray
    pairs: np.ndarray
    seen: np.ndarray
    labels: np.ndarray
    images: np.ndarray | None = None  # optional: each row's file name
    also: np.ndarray | None = None  # optional: bool [images, candidates], each image's other true pairs
    world: str | None = None  # optional: says that the pairs are exactly the candidates of this world

    @classmethod
    def load(cls, path: Path) -> "ScoreFile":
        arrays = _read_arrays(path)
        for name, (dimensions, kinds, description) in _LAYOUT.items():
            if name not in arrays:
                raise UserError(f"{path} has no array '{name}'. It needs {', '.join(_LAYOUT)}: see docs/evaluation.md.")
            if arrays[name].ndim != dimensions or arrays[name].dtype.kind not in kinds:
                found = f"{arrays[name].dtype} {list(arrays[name].shape)}"
                raise UserError(f"{path}: '{name}' is {found}. Save it as {description}.")
        if not np.isin(arrays["seen"], (0, 1)).all():
            raise UserError(f"{path}: 'seen' holds numbers other than 0 and 1. Save it as bool [candidates].")
        try:
            pairs, images = _text(arrays["pairs"]), _text(arrays["images"]) if "images" in arrays else None
        except UnicodeDecodeError:
            raise UserError(f"{path}: some names are bytes that are not UTF-8. Save text with dtype=str.") from None
        world = arrays["world"].tolist() if "world" in arrays else None
        if world not in (None, "closed", "open"):
            raise UserError(f"{path}: 'world' is neither 'closed' nor 'open'. Correct it or leave it out.")
        seen = arrays["seen"].astype(bool)
        file = cls(arrays["scores"], pairs, seen, arrays["labels"], images, arrays.get("also"), world)
        if fault := file._fault():
            raise UserError(f"{path}: {fault}")
        return file

    def _fault(self) -> str | None:
        images, candidates = self.scores.shape
        if (self.pairs.shape, self.seen.shape, self.labels.shape) != ((candidates, 2), (candidates,), (images,)):
            shapes = ", ".join(f"{name} {list(getattr(self, name).shape)}" for name in _LAYOUT)
            return f"the shapes disagree ({shapes}). Give 'scores' a row for each label and a column for each pair."
        if ((self.labels < 0) | (self.labels >= candidates)).any():
            return f"some labels are outside 0 to {candidates - 1}. A label is a row of 'pairs', counted from 0."
        if self.also is not None and (self.also.shape != self.scores.shape or self.also.dtype != bool):
            return f"'also' is {self.also.dtype} {list(self.also.shape)}. Save it as bool [images, candidates]."
        if self.also is not None and self.also.sum(1).max() > MOST_ATTRIBUTES + 1:
            return f"'also' gives an image more than {MOST_ATTRIBUTES} other true pairs, which is the limit."
        if len(set(map(tuple, self.pairs.tolist()))) < candidates:
            return "a pair is listed twice. Give each candidate one column."
        if self.seen[self.labels].all() or not self.seen[self.labels].any():
            return "the metrics need images of both seen and unseen pairs. Check 'seen' and 'labels'."
        if not np.isfinite([self.scores.min(), self.scores.max()]).all():
            return "some scores are NaN or infinite. To rule a pair out, give it a low finite score."
        return None

    def save(self, path: Path) -> None:
        with replacing(path) as scratch:
            with scratch.open("wb") as file:
                np.savez(file, **{name: array for name, array in vars(self).items() if array is not None})
            with zipfile.ZipFile(scratch, "a") as archive:
                archive.comment = b"czsl-bench"  # so that a later export may replace it

    def figures(self, summary: Summary | None = None) -> dict[str, float]:
        """With the filtered ones if it tells of other true pairs, and with the groups' if it has new words."""
        summary, pairs = summary or self.summary(), self._indices()
        groups = group_of(summary.pairs, pairs[self.seen])
        with_groups = groups.max() >= GROUPS.index("new_attr")
        return metrics(summary) | (group_accuracies(summary.judged(True), groups) if with_groups else {})

    def doubtful_candidates(self) -> int:
        """How many unseen candidates have no image, and so may belong to another split. 0 if it names its world."""
        return 0 if self.world else len(np.setdiff1d(np.flatnonzero(~self.seen), self.labels))

    def _indices(self) -> np.ndarray:
        return np.stack([np.unique(names, return_inverse=True)[1] for names in self.pairs.T], axis=1)

    def other_columns(self) -> np.ndarray | None:
        """[images, most], then -1: those of `also`, or else of the other rows with the same image and object."""
        if self.also is not None:
            found = padded(
                [set(np.flatnonzero(row).tolist()) - {label} for row, label in zip(self.also, self.labels, strict=True)]
            )
            return np.full((len(self.labels), 1), -1) if found is None else found
        if self.images is None or self.images.shape != self.labels.shape:
            return None
        rows, true = list(zip(self.images.tolist(), self.pairs[self.labels, 1].tolist(), strict=True)), defaultdict(set)
        for image, label in zip(rows, self.labels.tolist(), strict=True):
            true[image].add(label)
        if max(map(len, true.values())) > MOST_ATTRIBUTES + 1:
            raise UserError(
                f"'images' gives one name to over {MOST_ATTRIBUTES} attributes. Name each image, or leave it out."
            )
        return padded([true[image] - {label} for image, label in zip(rows, self.labels.tolist(), strict=True)])

    def summary(self, indices: np.ndarray | None = None, others: np.ndarray | None = None) -> Summary:
        """`indices` are the pairs' attributes and objects in some vocabulary, and `others` is as a Reducer takes it.

        By default both are the file's own.
        """
        indices = self._indices() if indices is None else indices
        if others is None and (own := self.other_columns()) is not None:
            others = np.where(own[..., None] < 0, -1, indices[own])
        pairs, labels = torch.tensor(indices), torch.tensor(self.labels.astype(np.int64))
        reducer = Reducer(
            pairs[labels], torch.tensor(self.seen)[labels], None if others is None else torch.tensor(others)
        )
        precision = np.float32 if self.scores.dtype in (np.float16, np.float32) else np.float64
        step = max(_SCORES_IN_A_BLOCK // len(pairs), 1)
        for seen in (True, False):
            columns = torch.tensor(np.flatnonzero(self.seen == seen))
            true_columns = torch.full((len(pairs),), -1).index_put((columns,), torch.arange(len(columns)))[labels]
            side_by_side = columns[-1] - columns[0] + 1 == len(columns)
            for rows in (slice(start, start + step) for start in range(0, len(labels), step)):
                block = torch.from_numpy(np.ascontiguousarray(self.scores[rows], dtype=precision))
                block = (
                    block[:, columns[0] : columns[-1] + 1]
                    if side_by_side
                    else block.gather(1, columns.expand(len(block), -1))
                )
                reducer.add(rows, block, pairs[columns], seen, true_columns[rows])
        return reducer.summary()


def _text(names: np.ndarray) -> np.ndarray:
    return np.strings.decode(names, "utf-8") if names.dtype.kind == "S" else names.astype(str)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} holds more than {size(MAX_BYTES)}, which is the limit. Save fewer scores.")
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in (*_LAYOUT, "images", "also", "world") if name in arrays}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise UserError(f"{path} is damaged, or is not an .npz file. Write it with numpy.savez.") from None
    except (ValueError, MemoryError) as error:
        raise UserError(
            f"Cannot read an array of {path} ({error}). Pickled objects are never loaded: save text with dtype=str."
        ) from None


def never_first(scores: np.ndarray) -> float:
    """A finite score below all of these."""
    return -2 * abs(float(scores.min())) - 1
