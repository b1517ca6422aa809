"""Scans a runs folder, and builds a ResultSet for each experiment."""

import gc
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.errors import UserError
from czsl_bench.records.conditions import Versioned, versioned_in
from czsl_bench.records.experiment_names import Pointer, read_names
from czsl_bench.records.formats import FAILURE, RESULT, Failure, Record, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.lineage import completed
from czsl_bench.records.result_set import ResultSet, grouped

PLAN = "plan.json"  # beside the seeds' folders
_KINDS: dict[str, type[Run]] = {RESULT: Record, FAILURE: Failure, PLAN: Run}


def stored_files(runs: Path) -> Iterator[Path]:
    """Yields one file from each folder that has any: its record, or else its failure, or else its plan."""
    for folder, files in folders_under(runs):
        if name := next((name for name in _KINDS if name in files), None):
            yield folder / name


def folders_under(runs: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder with the names of its files, in a fixed order. Links are followed, but never twice."""
    visited = set()
    for folder, children, files in os.walk(runs, followlinks=True):
        status = os.stat(folder)
        if (status.st_dev, status.st_ino) in visited:
            children.clear()
            continue
        visited.add((status.st_dev, status.st_ino))
        # An experiment's folder, which has origin.json, keeps copies of the method's files. They are not records.
        children[:] = sorted(name for name in children if name not in ("source", "files") or "origin.json" not in files)
        yield Path(folder), files


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would spend most of the time on the many small objects of records."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@dataclass
class Scan:
    """The result of scanning a runs folder."""

    experiments: list[ResultSet]  # one for each id, finished or not
    problems: list[str]  # a message for each file that was left out

    def results(self) -> list[ResultSet]:
        """Returns what tables show: each experiment with a finished or failed seed.

        An experiment whose seeds may not be averaged is divided into several results.
        """
        results = [group for each in self.experiments if each.records or each.failed for group in each.seed_groups()]
        number_versions(results)
        relate(results)
        return results


@without_collection()
def scan(*roots: Path) -> Scan:
    """Reads every record, failure and plan under these folders, and groups them by experiment."""
    stored: dict[Path, Run] = {}
    problems: list[str] = []
    for root in roots:
        for path in stored_files(root.absolute()):
            try:
                stored[path] = read_run(_KINDS[path.name], path)
            except UserError as error:
                problems.append(f"{error} It is left out.")
                with suppress(UserError):  # if its header is whole, `status` and `remove` still find it
                    stored[path] = read_run(Run, path)
    files = defaultdict[str, dict[Path, Run]](dict)
    for path, run in zip(stored, completed(list(stored.values())), strict=True):
        files[run.identity()][path] = run
    experiments = [ResultSet.of(identity, own) for identity, own in files.items()]
    _attach_names(experiments, [pointer for root in roots for pointer in read_names(root).pointers])
    return Scan(experiments, problems)


def _attach_names(experiments: Sequence[ResultSet], pointers: Sequence[Pointer]) -> None:
    """Gives each experiment the names that point to it. A rescored experiment gets the names of its parent."""
    held = defaultdict[str, dict[str, None]](dict)
    for pointer in pointers:
        for identity in pointer.ids:
            held[identity][pointer.name] = None
    for result in experiments:
        parent = result.run.parent if result.run.marks.rescored else None
        result.held_names = list(held.get(parent.id if parent else result.identity, ()))


def unequal_copies(results: Iterable[ResultSet]) -> Iterator[str]:
    """Yields a message for each seed that is stored twice with different metrics."""
    for result in results:
        for path, run in result.files.items():
            if not isinstance(run, Record):
                continue
            kept = result.records[run.seed]
            if (run.metrics.val, run.metrics.test) != (kept.metrics.val, kept.metrics.test):
                yield f"{path.parent} repeats {result.folders[run.seed]} with other metrics. It is left out."


def number_versions(results: Sequence[ResultSet]) -> None:
    """Numbers the different contents that one name has had, in the order in which they were first run."""
    uses = defaultdict[tuple[str, ...], list[Versioned]](list)
    for result in sorted(results, key=lambda result: (result.first_run, result.identity)):
        for key, value in result.conditions.items():
            # A file belongs to one method, but a split or a backbone is the same for all methods.
            owner = "" if key == "split" or key.startswith("protocol.") else result.method
            for content in versioned_in(value) if isinstance(value, Versioned | list | dict) else ():
                uses[owner, key, content.name].append(content)
    for contents in uses.values():
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(each.digest for each in contents), 1)}
        for content in contents:
            content.version = numbers[content.digest]
            content.versions = len(numbers)


def relate(results: Sequence[ResultSet]) -> None:
    """Fills in the fields of each ResultSet that depend on the other experiments."""
    counted = (result for result in results if result.marks.shared_images is not None)
    shared = {result.run.content.split: result.marks.shared_images for result in counted}
    for result in results:
        result.shared_images = shared.get(result.run.content.split)
    for alternatives in grouped(results, lambda result: (result.method, result.protocol_key)).values():
        ranks: dict[object, int] = {}
        for place, result in enumerate(sorted(alternatives, key=lambda result: result.val_order), 1):
            result.alternatives = len(alternatives)
            # Equal results share a rank, so the id at the end of the sort key is left out.
            result.val_rank = ranks.setdefault(result.val_order[:-1], place)
