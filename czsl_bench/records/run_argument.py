"""Resolves the RUN argument of every command: a name, an id, or the path of an experiment or a seed."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.errors import UserError, list_names, suggestion
from czsl_bench.records.experiment_names import read_names
from czsl_bench.records.formats import FAILURE, RESULT, Record, Run
from czsl_bench.records.io import read_run
from czsl_bench.records.pack_files import opened
from czsl_bench.records.result_set import ResultSet, grouped, labels, title
from czsl_bench.records.scanning import PLAN, Scan, number_versions, scan

BY_VAL = "@val"  # after a name, it means the experiment that is best on val
_SHORTEST_ID = 4
log = logging.getLogger(__name__)


def _name_in(wanted: str) -> str:
    name = wanted.removesuffix(BY_VAL)
    return Path(name).stem if name.endswith(".py") else name


def matching(results: Sequence[ResultSet], wanted: str) -> list[ResultSet]:
    """Returns the experiments that `wanted` fits.

    `wanted` may be a current or earlier name, an id, the start of an id, or the name of a method's file.
    """
    name = _name_in(wanted)
    return (
        [result for result in results if name in result.names or name == result.identity]
        or [result for result in results if name.lower() in map(str.lower, result.names)]
        or [result for result in results if len(wanted) >= _SHORTEST_ID and result.identity.startswith(wanted)]
    )


def holders(found: Sequence[ResultSet], wanted: str) -> list[ResultSet]:
    """Returns those of the matching experiments to which the name points now."""
    return [] if wanted.endswith(BY_VAL) else [result for result in found if result.holds(_name_in(wanted))]


def followed(found: Sequence[ResultSet], wanted: str) -> list[ResultSet]:
    """Returns, for each method and dataset, the experiments that the name points to, or all if it points to none."""
    groups = grouped(found, lambda result: (result.method, result.run.dataset)).values()
    return [result for own in groups for result in holders(own, wanted) or own]


def is_pack(wanted: str) -> bool:
    return wanted.lower().endswith(".zip")


@dataclass(frozen=True)
class Selection:
    """The experiment and the seeds that a RUN argument means."""

    result: ResultSet  # if a path was given, it has only the files at that path
    seed: int | None  # None means all seeds
    path: Path | None = None
    others: Sequence[ResultSet] = ()  # all other experiments of the runs folder
    passed_over: Sequence[ResultSet] = ()  # the experiments that the name also fits, but does not point to

    def finished(self) -> list[tuple[Path, Record]]:
        """Returns the path and the unchanged record of each selected, finished seed, in the order of the seeds."""
        files = _record_files(self.result)
        if not files or self.seed not in (None, *files):
            which = "" if self.seed is None else f" {self.seed}"
            others = f" It has: {list_names(sorted(files))}." if files else ""
            raise UserError(f"{title(self.result.run)} has no finished seed{which}.{others}")
        return [(files[seed], read_run(Record, files[seed])) for seed in sorted(files) if self.seed in (None, seed)]

    def results(self) -> list[ResultSet]:
        """Returns the selected seeds as a table would show them, with the experiment's rank on val."""
        whole = Scan([self.result, *self.others], []).results()
        ranked = next(result for result in whole if result.identity == self.result.identity)
        files = {path: run for path, run in self.result.files.items() if self.seed in (None, run.seed)}
        groups = [group for group in ResultSet.of(self.result.identity, files).seed_groups() if group.records]
        number_versions(groups)
        for group in groups:
            group.val_rank = ranked.val_rank
            group.alternatives = ranked.alternatives
            group.shared_images = ranked.shared_images
        return groups


def _record_files(result: ResultSet) -> dict[int, Path]:
    """Returns each seed's record file. Damaged records are included, so that reading one reports its fault."""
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

    A name means the experiment that it points to. If it points to none but fits several, three options narrow them:
    `trained` keeps those with trained seeds of their own, `preferred` keeps those for which it returns True, and
    `by_val` takes the best on val.
    """
    if trained and is_pack(wanted):
        wanted = str(opened(Path(wanted).expanduser()))
    everything = scan(runs).experiments
    on_dataset = [result for result in everything if dataset in (None, result.run.dataset)]
    found = matching(on_dataset, wanted)
    path = None
    if not found and any(pointer.name == wanted for pointer in read_names(runs).pointers):
        # A known name must not be taken as a path, which `remove` would delete.
        where = f" on {dataset}" if dataset else " any more"
        raise UserError(f"There is no run '{wanted}'{where}. `czsl-bench status` shows the experiments and names.")
    if not found and wanted and os.path.lexists(given := os.path.abspath(os.path.expanduser(wanted))):
        path = Path(given)
        found, own_seed = at_path(path)
        found = [result for result in found if dataset in (None, result.run.dataset)]
        if seed is not None and own_seed not in (None, seed):
            raise UserError(f"{wanted} is seed {own_seed}, not {seed}. Leave --seed out.")
        seed = seed if own_seed is None else own_seed
    if not found:
        methods = {name for result in on_dataset for name in (result.method, *result.variants)}
        hint = suggestion(wanted, methods) if methods else f"There are none under {runs}: set paths.runs."
        raise UserError(f"There is no run '{wanted}'{f' on {dataset}' if dataset else ''}. {hint}")
    fitting = found
    if path is None:
        found = followed(found, wanted)
    if trained or (path is None and holders(found, wanted)):
        found = [result for result in found if not result.run.marks.rescored] or found
    passed_over = [result for result in fitting if result not in found] if holders(found, wanted) else []
    if trained and not holders(found, wanted):
        found = [result for result in found if _record_files(result)] or found
    found = [result for result in found if preferred(result.run)] or found
    if (by_val or wanted.endswith(BY_VAL)) and path is None:
        found = chosen_on_val(found, wanted)
    if len(found) > 1 or passed_over:
        number_versions(found if path else everything)
    if len(found) > 1:
        raise several_at_path(found) if path else ambiguous(wanted, found)
    if passed_over:
        log.info(f"'{wanted}' means {described(found[0], labels(fitting)[found[0]])}")
    others = [result for result in everything if result.identity != found[0].identity]
    return Selection(found[0], seed, path, others, passed_over)


def chosen_on_val(found: list[ResultSet], wanted: str) -> list[ResultSet]:
    """Returns only the best on val, if a name fits several experiments of one method and protocol, or else all."""
    is_name = wanted.endswith(BY_VAL) or _name_in(wanted).lower() == found[0].method.lower() or holders(found, wanted)
    if is_name and len({(result.method, result.protocol_key) for result in found}) == 1:
        return [min(found, key=lambda result: result.val_order)]
    return found


def described(result: ResultSet, label: str) -> str:
    """Returns one line with the experiment's id, the time of its last seed, its title and its label."""
    when = f"{result.last_run[:16].replace('T', ' ')} UTC" if result.last_run else "no date"
    return "  ".join(filter(None, [result.identity, when, title(result.run), label]))


def ambiguous(wanted: str, found: Sequence[ResultSet]) -> UserError:
    """Returns the error for a name that fits several experiments."""
    apart = labels(found)
    newest_first = sorted(found, key=lambda result: result.last_run, reverse=True)
    lines = "".join(f"\n  {described(result, apart[result])}" for result in newest_first)
    if len({result.run.dataset for result in found}) > 1:
        fix = "Give --dataset"
    elif len({result.method for result in found}) > 1:
        fix = f"Add its method, as in '{newest_first[0].method} ({wanted})'"
    else:
        fix = f"Write {_name_in(wanted)}{BY_VAL} for the best on val, name one with `run --name`"
        if len({result.protocol_key for result in found}) > 1:
            fix = "Name one by repeating its `run` with --name"
    return UserError(f"'{wanted}' fits several experiments. {fix}, or give one of these ids (newest first):{lines}")


def several_at_path(found: Sequence[ResultSet]) -> UserError:
    """Returns the error for a path with several experiments. It lists folders, as ids work only in the runs folder."""
    lines = []
    for result, label in labels(found).items():
        file = next(iter(result.files))
        folder = file.parent if file.name == PLAN else file.parent.parent
        lines.append(f"\n  {folder}  {title(result.run)}  {label}".rstrip())
    return UserError(f"That path holds several experiments. Give --dataset, or one of these folders:{''.join(lines)}")


def at_path(path: Path) -> tuple[list[ResultSet], int | None]:
    """Returns the experiments at a path, and the seed if the path is that of one seed."""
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
