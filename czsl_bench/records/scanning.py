"""The one scan of a runs folder, which gives a ResultSet for each experiment."""

import gc
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.errors import UserError
from czsl_bench.records.conditions import Versioned, versioned_in
from czsl_bench.records.formats import FAILURE, RESULT, Failure, Record, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.lineage import completed
from czsl_bench.records.names import Pointer, read_names
from czsl_bench.records.result_set import ResultSet, grouped

PLAN = "plan.json"  # beside the seeds' folders
_KINDS: dict[str, type[Run]] = {RESULT: Record, FAILURE: Failure, PLAN: Run}


def stored_files(runs: Path) -> Iterator[Path]:
    """For each folder that has one, its record, or else its failure or its plan."""
    for folder, files in folders_under(runs):
        if name := next((name for name in _KINDS if name in files), None):
            yield folder / name


def folders_under(runs: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and its files, in a fixed order. Links are followed, once."""
    visited = set()
    for folder, children, files in os.walk(runs, followlinks=True):
        status = os.stat(folder)
        if (status.st_dev, status.st_ino) in visited:
            children.clear()
            continue
        visited.add((status.st_dev, status.st_ino))
        # Beside its origin.json, an experiment keeps its method's own files, which may have any names.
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
class Scan:
    experiments: list[ResultSet]  # one for each id, finished or not
    problems: list[str]  # about the files that were left out

    def results(self) -> list[ResultSet]:
        """What tables show: the experiments with a finished or a failed seed, split where seeds may not be averaged."""
        results = [part for each in self.experiments if each.records or each.failed for part in each.parts()]
        number_versions(results)
        relate(results)
        return results


@without_collection()
def scan(*roots: Path) -> Scan:
    stored, problems = dict[Path, Run](), list[str]()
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
    """A rescored experiment has the names of the one that it rescores."""
    held = defaultdict[str, dict[str, None]](dict)
    for pointer in pointers:
        for identity in pointer.ids:
            held[identity][pointer.name] = None
    for result in experiments:
        parent = result.run.parent if result.run.marks.rescored else None
        result.held_names = list(held.get(parent.id if parent else result.identity, ()))


def unequal_copies(results: Iterable[ResultSet]) -> Iterator[str]:
    """A message for each seed that is stored twice with different metrics."""
    for result in results:
        for path, run in result.files.items():
            if isinstance(run, Record) and run is not (kept := result.records[run.seed]):
                theirs, ours = (run.metrics.val, run.metrics.test), (kept.metrics.val, kept.metrics.test)
                if theirs != ours:
                    yield f"{path.parent} repeats {result.folders[run.seed]} with other metrics. It is left out."


def number_versions(results: Sequence[ResultSet]) -> None:
    """Where one name has stood for several contents, numbers them in the order in which they were first run."""
    uses = defaultdict[tuple[str, ...], list[Versioned]](list)
    for result in sorted(results, key=lambda result: (result.first_run, result.identity)):
        for key, value in result.conditions.items():
            # A file belongs to its method, where a split or a backbone is the same for all methods.
            owner = "" if key == "split" or key.startswith("protocol.") else result.method
            for content in versioned_in(value) if isinstance(value, Versioned | list | dict) else ():
                uses[owner, key, content.name].append(content)
    for contents in uses.values():
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(each.digest for each in contents), 1)}
        for content in contents:
            content.version, content.versions = numbers[content.digest], len(numbers)


def relate(results: Sequence[ResultSet]) -> None:
    """Fills in what an experiment learns from the others."""
    counted = (result for result in results if result.marks.shared_images is not None)
    shared = {result.run.content.split: result.marks.shared_images for result in counted}
    for result in results:
        result.shared_images = shared.get(result.run.content.split)
    for alternatives in grouped(results, lambda result: (result.method, result.protocol_key)).values():
        ranks: dict[object, int] = {}
        for place, result in enumerate(sorted(alternatives, key=lambda result: result.val_order), 1):
            # Equal results share a rank. The last part of the order is the id.
            result.alternatives, result.val_rank = len(alternatives), ranks.setdefault(result.val_order[:-1], place)
