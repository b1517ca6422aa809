"""What RUN means, for every command: a method, a variant, an id, or the path of an experiment or a seed."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.errors import UserError, some, suggestion
from czsl_bench.records.formats import FAILURE, RESULT, Record, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.packs import opened
from czsl_bench.records.result_set import ResultSet, labels, title
from czsl_bench.records.scanning import PLAN, Scan, number_versions, scan

_SHORTEST_ID = 4


def matching(results: Sequence[ResultSet], wanted: str) -> list[ResultSet]:
    """The experiments with this name, with this id or start of an id, or whose method has this file's name."""
    name = Path(wanted).stem if wanted.endswith(".py") else wanted
    return (
        [result for result in results if name in result.names or name == result.identity]
        or [result for result in results if name.lower() in map(str.lower, result.names)]
        or [result for result in results if len(wanted) >= _SHORTEST_ID and result.identity.startswith(wanted)]
    )


def is_pack(wanted: str) -> bool:
    return wanted.lower().endswith(".zip")


@dataclass(frozen=True)
class Selection:
    row: ResultSet  # if a path was given, with the files at that path alone
    seed: int | None  # None for all
    path: Path | None = None
    others: Sequence[ResultSet] = ()  # all other experiments of the runs folder

    def finished(self) -> list[tuple[Path, Record]]:
        """The file and the record of each finished seed, in order. Each record is as its file has it."""
        files = _record_files(self.row)
        if not files or self.seed not in (None, *files):
            which = "" if self.seed is None else f" {self.seed}"
            others = f" It has: {some(sorted(files))}." if files else ""
            raise UserError(f"{title(self.row.run)} has no finished seed{which}.{others}")
        return [(files[seed], read_run(Record, files[seed])) for seed in sorted(files) if self.seed in (None, seed)]

    def results(self) -> list[ResultSet]:
        """The selected seeds as a table would show them, with the experiment's place on val among its method's."""
        whole = Scan([self.row, *self.others], []).results()
        standing = next(result for result in whole if result.identity == self.row.identity)
        files = {path: run for path, run in self.row.files.items() if self.seed in (None, run.seed)}
        parts = [part for part in ResultSet.of(self.row.identity, files).parts() if part.records]
        number_versions(parts)
        for part in parts:
            part.val_rank, part.alternatives = standing.val_rank, standing.alternatives
            part.shared_images = standing.shared_images
        return parts


def _record_files(result: ResultSet) -> dict[int, Path]:
    """It includes damaged records, so that reading one says what is wrong with it."""
    return {run.seed: path for path, run in reversed(result.files.items()) if path.name not in (PLAN, FAILURE)}


def select(
    runs: Path,
    wanted: str,
    dataset: str | None,
    seed: int | None,
    trained: bool = False,
    preferred: Callable[[Run], bool] = bool,
    by_val: bool = False,
) -> Selection:
    """Finds the one experiment that `wanted` means.

    With `trained`, a name that fits several means the one that has trained seeds of its own, and of those the
    `preferred` one. With `by_val`, a method's name then means the experiment that val chooses.
    """
    if trained and is_pack(wanted):
        wanted = str(opened(Path(wanted).expanduser()))
    everything = scan(runs).experiments
    on_dataset = [result for result in everything if dataset in (None, result.run.dataset)]
    found, path = matching(on_dataset, wanted), None
    if not found and wanted and os.path.lexists(given := os.path.abspath(os.path.expanduser(wanted))):
        found, own_seed = at_path(path := Path(given))
        found = [result for result in found if dataset in (None, result.run.dataset)]
        if seed is not None and own_seed not in (None, seed):
            raise UserError(f"{wanted} is seed {own_seed}, not {seed}. Leave --seed out.")
        seed = seed if own_seed is None else own_seed
    if not found:
        methods = {result.method for result in on_dataset}
        hint = suggestion(wanted, methods) if methods else f"There are none under {runs}: set paths.runs."
        raise UserError(f"There is no run '{wanted}'{f' on {dataset}' if dataset else ''}. {hint}")
    if trained:
        found = [result for result in found if _record_files(result) and not result.run.marks.rescored] or found
    found = [result for result in found if preferred(result.run)] or found
    if by_val and path is None:
        found = chosen_on_val(found, wanted)
    if len(found) > 1:
        number_versions(found if path else everything)
        raise ambiguous(wanted, found)
    others = [result for result in everything if result.identity != found[0].identity]
    return Selection(found[0], seed, path, others)


def chosen_on_val(found: list[ResultSet], wanted: str) -> list[ResultSet]:
    """Val's choice alone, if `wanted` is a method's name and its experiments share a protocol. Otherwise all."""
    name = Path(wanted).stem if wanted.endswith(".py") else wanted
    if {(result.method.lower(), result.protocol_key) for result in found} == {(name.lower(), found[0].protocol_key)}:
        return [min(found, key=lambda result: result.val_order)]
    return found


def ambiguous(wanted: str, found: Sequence[ResultSet]) -> UserError:
    lines = [f"\n  {result.identity}  {title(result.run)}  {label}" for result, label in labels(found).items()]
    return UserError(
        f"'{wanted}' fits several experiments. Give --dataset, or one of these ids in its place:{''.join(lines)}"
    )


def at_path(path: Path) -> tuple[list[ResultSet], int | None]:
    """The experiments at a path, and the seed if it is the path of one."""
    if path.is_file() and path.name not in (PLAN, RESULT, FAILURE):
        if path.suffix != ".json":
            raise UserError(f"{path} is not a record. Give a result.json, a run's folder, or a method, variant or id.")
        run = read_run(Run, path)
        with suppress(UserError):  # it may be a copy of a plan or a failure
            run = read_run(Record, path)
        return [ResultSet(run.identity(), run, {path: run})], run.seed
    folder = path.parent if path.is_file() else path
    found = scan(folder)
    for result in found.experiments:
        for file, run in result.files.items():
            if file.parent == folder and file.name != PLAN:
                return [ResultSet(result.identity, run, {file: run})], run.seed
    if not found.experiments and (unfinished := re.fullmatch(r"seed-(\d+)", folder.name)):
        beside = scan(folder.parent).experiments
        return [ResultSet(result.identity, result.run) for result in beside], int(unfinished[1])
    if found.problems and not found.experiments:
        raise UserError(found.problems[0].removesuffix(" It is left out."))
    return found.experiments, None
