"""Finds the seeds that are done, running, failed or missing under a runs folder."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.errors import UserError
from czsl_bench.records.formats import RESULT, Failure, Record, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.result_set import ResultSet, labels
from czsl_bench.records.scanning import PLAN, number_versions, scan
from czsl_bench.records.seed_folder import SeedFolder

Seed = tuple[ResultSet, int, SeedFolder]


@dataclass(frozen=True)
class SeedStatus:
    """One line of `czsl-bench status`."""

    dataset: str
    method: str
    id: str
    seed: int
    state: str
    detail: str
    variant: str | None
    differences: str  # how the experiment differs from the others of this method and dataset
    names: list[str]  # the names that point to the experiment


def statuses(seeds: Iterable[Seed]) -> list[SeedStatus]:
    seeds = list(seeds)
    apart = labels(dict.fromkeys(result for result, _, _ in seeds))
    found = []
    for result, seed, folder in seeds:
        run = result.run
        state, detail = _state(folder)
        # Only the scan can tell that a seed's parent has changed.
        if state == "done" and seed in result.records and result.records[seed].marks.outdated:
            state = "outdated"
        variant = next(iter(result.variants), None)
        names = list(result.held_names)
        found.append(
            SeedStatus(run.dataset, run.method, result.identity, seed, state, detail, variant, apart[result], names)
        )
    return found


def _state(folder: SeedFolder) -> tuple[str, str]:
    state = str(folder.state())
    detail = ""
    try:
        if state == "done":
            read_run(Record, folder.result)
        elif state == "failed":
            detail = read_run(Failure, folder.failure).error.splitlines()[-1]
        elif state != "missing" and (progress := folder.read_progress()):
            detail = f"epoch {progress.epoch} of {progress.epochs}"
    except UserError as error:
        state, detail = "damaged", str(error)
    return state, detail


def planned_seeds(experiments: Iterable[tuple[Run, Sequence[SeedFolder]]]) -> list[Seed]:
    """Returns the seeds of planned experiments, in the form that `statuses` takes."""
    folders = {ResultSet(run.identity(), run): own for run, own in experiments}
    number_versions(list(folders))
    return [(result, seed, folder) for result, own in folders.items() for seed, folder in enumerate(own)]


def everything_under(root: Path, problems: list[str]) -> Iterator[Seed]:
    """Yields the seeds that commands have asked for, started or not. Messages on bad files are added to `problems`."""
    runs = RunsFolder(root)
    found = scan(root)
    problems += found.problems
    number_versions(found.experiments)
    for result in found.experiments:
        stored: dict[int, Path] = {}
        for path, run in result.files.items():
            if path.name != PLAN and (run.seed not in stored or stored[run.seed].name != RESULT):
                stored[run.seed] = path
        asked = {run.seed for run in result.files.values()}
        if not result.marks.imported:
            asked.update(range(max(run.seeds for run in result.files.values())))
        for seed in sorted(asked):
            yield result, seed, SeedFolder(stored[seed].parent) if seed in stored else runs.seed(result.run, seed)
