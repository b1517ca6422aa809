"""The score summary: about a dozen numbers for each image, from which all metrics can be computed."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from czsl_bench.errors import UserError
from czsl_bench.files import digest, write_atomically

KS = (1, 3, 5)
DEPTH = max(KS)
_FILTERED = "filtered_"


@dataclass(frozen=True)
class Summary:
    """The scores that the metrics need, with one row for each of N images.

    A competing pair ("rival" in the stored names) is any candidate other than the true pair. If an image has too few
    competing pairs, the remaining scores are minus infinity.
    """

    pairs: np.ndarray  # [N, 2], the true attribute and object
    seen: np.ndarray  # whether the true pair is a training pair
    true: np.ndarray  # the score of the true pair
    seen_rivals: np.ndarray  # [N, DEPTH], the best scores of seen competing pairs, in descending order
    unseen_rivals: np.ndarray
    # At infinite bias, how many candidates (up to DEPTH) outrank the best one that has the true attribute or object.
    attr_ahead: np.ndarray
    obj_ahead: np.ndarray
    # [N, 2], the attribute and object of the best competing pair. Among equal scores, it is the first by attribute and
    # then object. The values have no meaning if there is no competing pair. Summaries of format 1 lack them.
    best_seen_rival: np.ndarray | None = None
    best_unseen_rival: np.ndarray | None = None
    filtered: "Summary | None" = None  # the summary without each image's other true pairs, if some image has any

    def judged(self, filtered: bool) -> "Summary":
        """Returns the filtered summary if `filtered` is true and there is one, and otherwise this summary."""
        return self.filtered if filtered and self.filtered else self

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns all arrays, by the names under which they are stored."""
        arrays = {name: array for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        if self.filtered:
            arrays |= {_FILTERED + name: array for name, array in self.filtered.arrays().items()}
        return arrays

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Summary":
        """Builds a summary from the result of `arrays`."""
        inner = {name.removeprefix(_FILTERED): arrays[name] for name in arrays if name.startswith(_FILTERED)}
        own = {field.name: arrays[field.name] for field in fields(cls)[:-1] if field.name in arrays}
        return cls(**own, filtered=cls.of_arrays(inner) if inner else None)

    @classmethod
    def joined(cls, parts: Sequence["Summary"]) -> "Summary":
        """Concatenates the summaries of several groups of images."""
        each = [part.arrays() for part in parts]
        return cls.of_arrays({name: np.concatenate([arrays[name] for arrays in each]) for name in each[0]})

    def take(self, rows: np.ndarray) -> "Summary":
        """Returns the summary of the images in these rows."""
        return self.of_arrays({name: array[rows] for name, array in self.arrays().items()})

    def digest(self) -> str:
        arrays = self.arrays()
        return digest(sorted(arrays), *(arrays[name].tobytes() for name in sorted(arrays)))

    def save(self, path: Path) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, **self.arrays())  # type: ignore[arg-type]
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path) -> "Summary":
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return cls.of_arrays(arrays)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
            raise UserError(
                f"{path} is missing or damaged. "
                "Copy it from where the run was made, or delete its folder and run again."
            ) from None
