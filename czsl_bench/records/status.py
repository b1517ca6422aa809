"""What is done, running, failed and missing under a runs folder."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.errors import UserError
from czsl_bench.records.formats import FAILURE, RESULT, Failure, Record, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.row_files import differences, rows_under
from czsl_bench.records.seed_folder import SeedFolder

Seed = tuple[Run, int, SeedFolder]


@dataclass(frozen=True)
class SeedStatus:
    dataset: str
    method: str
    id: str
    seed: int
    state: str
    detail: str
    variant: str | None
    differences: str  # from the other rows of this method and dataset


def statuses(seeds: Iterable[Seed]) -> list[SeedStatus]:
    seeds = list(seeds)
    apart = differences(run for run, _, _ in seeds)
    return [
        SeedStatus(run.dataset, run.method, run.identity(), seed, *_state(folder), run.variant, apart[run.identity()])
        for run, seed, folder in seeds
    ]


def _state(folder: SeedFolder) -> tuple[str, str]:
    state, detail = str(folder.state()), ""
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


def everything_under(root: Path, problems: list[str]) -> Iterator[Seed]:
    """The seeds that commands have asked for, whether or not they have started."""
    runs = RunsFolder(root)
    for row in rows_under(root, problems):
        files = row.seed_files(FAILURE) | row.seed_files(RESULT)
        asked = {
            seed for run in row.files.values() for seed in (run.seed, *range(0 if run.marks.imported else run.seeds))
        }
        for seed in sorted(asked):
            yield row.run, seed, SeedFolder(files[seed].parent) if seed in files else runs.seed(row.run, seed)
