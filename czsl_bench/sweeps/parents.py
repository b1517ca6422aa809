"""Finds the experiment that train.init_from names."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from czsl_bench.errors import UserError, list_names
from czsl_bench.records.formats import Run
from czsl_bench.records.run_argument import select
from czsl_bench.records.seed_folder import SeedFolder


class NamedStage(NamedTuple):
    """One method in one variant of a command or a suite."""

    method: str
    variant: str | None
    init_from: str
    at_defaults: bool = False  # its variant sets nothing for its method

    @property
    def full_name(self) -> str:
        return f"{self.method} ({self.variant})" if self.variant else self.method


def own_parent(wanted: str, child: NamedStage, stages: Sequence[NamedStage]) -> NamedStage | None:
    """Returns the stage of the same command or suite that has this name, or None if the name must be a stored one."""
    found = [stage for stage in stages if wanted in (stage.method, stage.variant, stage.full_name)]
    found = [stage for stage in found if stage.init_from != wanted and stage[:2] != child[:2]]
    found = [stage for stage in found if stage.method == child.method] or found
    found = [stage for stage in found if stage.variant == child.variant] or found
    found = [stage for stage in found if not stage.init_from] or found
    found = [stage for stage in found if stage.at_defaults and stage.method == wanted] or found
    if len(found) > 1:
        names = list_names(f"'{stage.full_name}'" for stage in found)
        raise UserError(f"train.init_from = '{wanted}' fits several experiments of this suite. Give one of: {names}.")
    return found[0] if found else None


def stored_parent(runs: Path, wanted: str, dataset: str) -> tuple[Run, dict[int, SeedFolder]]:
    """Returns the header of the stored experiment with this name, and the folders of its finished seeds.

    Where no stored name decides, a method's name means its first stage when a second stage of the same method exists.
    """
    try:
        finished = select(runs, wanted, dataset, None, True, lambda run: not run.is_derived).finished()
    except UserError as error:
        raise UserError(f"train.init_from: {error}") from None
    folders = {
        record.seed: SeedFolder(file.parent.absolute()) for file, record in finished if not record.marks.outdated
    }
    return Run.model_validate(finished[0][1].header()), folders
