"""Reads views from a finished feature bank, and checks each view against its checksum when it is first read."""

import itertools
import math
import mmap
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np

from czsl_bench.system import read_at

# Mapped pages count towards a process's memory, so a larger file is read row by row.
_MOST_BYTES_MAPPED = 500_000_000


def view_checksum(features: np.ndarray, row: int) -> int:
    """Returns a view's checksum. It includes the row's number, so a view in the wrong place counts as damaged."""
    return zlib.crc32(features.data, row)


class BankReader:
    """Reads one kind of a bank's features as an array [images * views, ...].

    Several threads may call `take` at once.
    """

    def __init__(
        self, path: Path, shape: tuple[int, ...], checksums: np.ndarray, on_damage: Callable[[], NoReturn]
    ) -> None:
        self.shape = shape
        self._checksums = checksums
        self._on_damage = on_damage
        self._checked = np.zeros(shape[0], dtype=bool)
        self._row_bytes = 2 * math.prod(shape[1:])
        size = shape[0] * self._row_bytes
        if len(checksums) < shape[0] or path.stat().st_size < size:
            on_damage()
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._mapped = None
        if size <= _MOST_BYTES_MAPPED:
            mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapped = np.frombuffer(mapping, "<f2", math.prod(shape)).reshape(shape)

    def take(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Copies the views with these row numbers into `out`, which must be contiguous, or into a new array."""
        if out is None:
            out = np.empty((len(rows), *self.shape[1:]), dtype="<f2")
        if not len(rows):
            return out
        if rows.min() < 0 or rows.max() >= self.shape[0]:
            raise IndexError(
                f"The rows {rows.min()} to {rows.max()} are not all among the bank's {self.shape[0]} views."
            )
        if self._mapped is None:
            self._read(rows, out)
        else:
            self._mapped.take(rows, axis=0, out=out, mode="clip")  # NumPy's own check would copy the rows twice
        self._check(rows, out)
        return out

    def _read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Reads each run of consecutive rows in one call."""
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        edges = [0, *breaks.tolist(), len(rows)]
        offsets = (rows.astype(np.int64) * self._row_bytes).tolist()
        target = out.view(np.uint8).data.cast("B")
        for start, stop in itertools.pairwise(edges):
            run = target[start * self._row_bytes : stop * self._row_bytes]
            if not read_at(self._file.fileno(), offsets[start], run):
                self._on_damage()

    def _check(self, rows: np.ndarray, views: np.ndarray) -> None:
        places = np.flatnonzero(~self._checked[rows])
        new_rows = rows[places]
        found = [view_checksum(views[place], row) for place, row in zip(places, new_rows.tolist(), strict=True)]
        if found != self._checksums[new_rows].tolist():
            self._on_damage()
        self._checked[new_rows] = True
