"""What RUN means, for every command: a method, a variant, an id, or the path of a row, a seed or a record."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from czsl_bench.errors import UserError, some, suggestion
from czsl_bench.records.formats import FAILURE, RESULT, Record, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import PLAN
from czsl_bench.records.packs import opened
from czsl_bench.records.row_files import RowFiles, differences, rows_under, title

_SHORTEST_ID = 4


class Named(Protocol):
    @property
    def identity(self) -> str: ...

    @property
    def names(self) -> list[str]: ...


AnyRow = TypeVar("AnyRow", bound=Named)


def called(rows: Sequence[AnyRow], wanted: str) -> list[AnyRow]:
    """The rows that go by this name, by this id or its start, or by the name of this method's file."""
    name = Path(wanted).stem if wanted.endswith(".py") else wanted
    return (
        [row for row in rows if name in row.names or name == row.identity]
        or [row for row in rows if name.lower() in map(str.lower, row.names)]
        or [row for row in rows if len(wanted) >= _SHORTEST_ID and row.identity.startswith(wanted)]
    )


@dataclass(frozen=True)
class Selection:
    row: RowFiles  # if a path was given, with the files at that path alone
    seed: int | None  # None for all
    path: Path | None = None

    def finished(self) -> list[tuple[Path, Record]]:
        """The file and the record of each finished seed, in order."""
        files = _records(self.row)
        if not files or self.seed not in (None, *files):
            which = "" if self.seed is None else f" {self.seed}"
            others = f" It has: {some(sorted(files))}." if files else ""
            raise UserError(f"{title(self.row.run)} has no finished seed{which}.{others}")
        return [(files[seed], read_run(Record, files[seed])) for seed in sorted(files) if self.seed in (None, seed)]


def _records(row: RowFiles) -> dict[int, Path]:
    """Of a seed and its copies, the first."""
    return {run.seed: path for path, run in reversed(row.files.items()) if path.name not in (PLAN, FAILURE)}


def select(
    runs: Path,
    wanted: str,
    dataset: str | None,
    seed: int | None,
    trained: bool = False,
    preferred: Callable[[Run], bool] = bool,
) -> Selection:
    """With `trained`, a name that fits several rows means the one that has trained seeds of its own,
    and of those the `preferred` one."""
    if trained and wanted.lower().endswith(".zip"):
        wanted = str(opened(Path(wanted).expanduser()))
    everything = [row for row in rows_under(runs, []) if dataset in (None, row.run.dataset)]
    found, path = called(everything, wanted), None
    if not found and wanted and os.path.lexists(given := os.path.abspath(os.path.expanduser(wanted))):
        found, own_seed = at_path(path := Path(given))
        found = [row for row in found if dataset in (None, row.run.dataset)]
        if seed is not None and own_seed not in (None, seed):
            raise UserError(f"{wanted} is seed {own_seed}, not {seed}. Leave --seed out.")
        seed = seed if own_seed is None else own_seed
    if not found:
        methods = {row.run.method for row in everything}
        hint = suggestion(wanted, methods) if methods else f"There are none under {runs}: set paths.runs."
        raise UserError(f"There is no run '{wanted}'{f' on {dataset}' if dataset else ''}. {hint}")
    if trained:
        found = [row for row in found if _records(row) and not row.run.marks.rescored] or found
    found = [row for row in found if preferred(row.run)] or found
    if len(found) > 1:
        apart = differences(row.run for row in found)
        lines = "".join(f"\n  {row.identity}  {title(row.run)}  {apart[row.identity]}" for row in found)
        raise UserError(f"'{wanted}' fits several rows. Give --dataset, or one of these ids in its place:{lines}")
    return Selection(found[0], seed, path)


def at_path(path: Path) -> tuple[list[RowFiles], int | None]:
    """The rows at a path, and the seed if it is the path of one."""
    if path.is_file() and path.name not in (PLAN, RESULT, FAILURE):
        if path.suffix != ".json":
            raise UserError(f"{path} is not a record. Give a result.json, a run's folder, or a method, variant or id.")
        run = read_run(Run, path)
        return [RowFiles(run, {path: run})], run.seed
    folder, problems = path.parent if path.is_file() else path, list[str]()
    rows = rows_under(folder, problems)
    for row in rows:
        for file, run in row.files.items():
            if file.parent == folder and file.name != PLAN:
                return [RowFiles(run, {file: run})], run.seed
    if not rows and (unfinished := re.fullmatch(r"seed-(\d+)", folder.name)):
        return [RowFiles(row.run) for row in rows_under(folder.parent, [])], int(unfinished[1])
    if problems and not rows:
        raise UserError(problems[0])
    return rows, None
