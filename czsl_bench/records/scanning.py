"""Reads every record under a folder."""

import gc
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from czsl_bench.errors import UserError
from czsl_bench.records.formats import FAILURE, RESULT, Failure, Record
from czsl_bench.records.io import read_run


def folders_under(runs: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and its files, in a fixed order. Links are followed, once."""
    visited = set()
    for folder, children, files in os.walk(runs, followlinks=True):
        status = os.stat(folder)
        if (status.st_dev, status.st_ino) in visited:
            children.clear()
            continue
        visited.add((status.st_dev, status.st_ino))
        # Beside its origin.json, a row keeps its method's own files, which may have any names.
        children[:] = sorted(name for name in children if name not in ("source", "files") or "origin.json" not in files)
        yield Path(folder), files


@contextmanager
def without_collection() -> Iterator[None]:
    """Records are many small objects with no cycles. Searching them for garbage would take most of the time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@dataclass
class StoredRuns:
    """Every run under one folder."""

    records: list[tuple[Path, Record]] = field(default_factory=list)
    failures: list[tuple[Path, Failure]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @classmethod
    @without_collection()
    def read(cls, *roots: Path) -> "StoredRuns":
        stored = cls()
        for folder, files in itertools.chain(*map(folders_under, roots)):
            try:
                if RESULT in files:
                    stored.records.append((folder, read_run(Record, folder / RESULT)))
                elif FAILURE in files:
                    stored.failures.append((folder, read_run(Failure, folder / FAILURE)))
            except UserError as error:
                stored.problems.append(f"{error} It is left out.")
        return stored
