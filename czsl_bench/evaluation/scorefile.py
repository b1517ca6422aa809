"""Reads and writes score files, which exchange scores with other programs."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from czsl_bench.errors import UserError, format_size
from czsl_bench.evaluation.labelling import ARRAYS, NOT_FINITE, Labelling, is_finite, require_form
from czsl_bench.evaluation.summary import Summary
from czsl_bench.files import replacing

MAX_BYTES = 32_000_000_000


@dataclass(frozen=True)
class ScoreFile:
    """The arrays of a score file. docs/reference/scores.md describes them."""

    scores: np.ndarray
    pairs: np.ndarray
    seen: np.ndarray
    labels: np.ndarray
    images: np.ndarray | None = None  # optional: each row's file name
    also: np.ndarray | None = None  # optional: bool [images, candidates], each image's other true pairs
    world: str | None = None  # optional: says that the pairs are exactly the candidates of this world

    @classmethod
    def load(cls, path: Path) -> "ScoreFile":
        """Reads and checks a score file. Raises UserError if the file is not valid."""
        arrays = _read_arrays(path)
        if absent := [name for name in ARRAYS if name not in arrays]:
            raise UserError(
                f"{path} has no array '{absent[0]}'. It needs {', '.join(ARRAYS)}: see docs/reference/scores.md."
            )
        scores = arrays["scores"]
        require_form(str(path), "scores", scores)
        labelling = Labelling.checked(str(path), arrays)
        if scores.shape != labelling.shape:
            shapes = ", ".join(f"{name} {list(arrays[name].shape)}" for name in ARRAYS)
            raise UserError(
                f"{path}: the shapes disagree ({shapes}). "
                "Give 'scores' a row for each label and a column for each pair."
            )
        if not is_finite(scores):
            raise UserError(f"{path}: {NOT_FINITE}")
        return cls(scores, **vars(labelling))

    @property
    def labelling(self) -> Labelling:
        return Labelling(self.pairs, self.seen, self.labels, self.images, self.also, self.world)

    def save(self, path: Path) -> None:
        with replacing(path) as scratch:
            with scratch.open("wb") as file:
                np.savez(file, **{name: array for name, array in vars(self).items() if array is not None})
            with zipfile.ZipFile(scratch, "a") as archive:
                archive.comment = b"czsl-bench"  # so that a later export may replace it

    def figures(self) -> dict[str, float]:
        """Returns every metric of these scores, with all their pairs as candidates."""
        return self.labelling.metrics(self.summary())

    def summary(self) -> Summary:
        return self.labelling.summary([self.scores])


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(
                    f"{path} holds more than {format_size(MAX_BYTES)}, which is the limit. Save fewer scores."
                )
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in (*ARRAYS, "images", "also", "world") if name in arrays}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise UserError(f"{path} is damaged, or is not an .npz file. Write it with numpy.savez.") from None
    except (ValueError, MemoryError) as error:
        raise UserError(
            f"Cannot read an array of {path} ({error}). Pickled objects are never loaded: save text with dtype=str."
        ) from None


def never_first(scores: np.ndarray) -> float:
    """Returns a finite score that is lower than all of these scores."""
    return -2 * abs(float(scores.min())) - 1
