"""The names file of a runs folder. A name points to ids, as a branch of git points to a commit.

Records and ids do not depend on this file. Without it, a name means every experiment whose records have that name.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from czsl_bench.errors import UserError
from czsl_bench.files import Lock, read_text, write_atomically
from czsl_bench.records.stored_metrics import Stored

NAMES = "names.json"  # directly in the runs folder
log = logging.getLogger(__name__)


class Pointer(Stored):
    """The experiments that a name points to, for one method on one dataset."""

    name: str  # the method's own name, a variant, or what --name gave
    method: str
    dataset: str
    ids: list[str]  # several only for a variant with a grid

    @property
    def key(self) -> tuple[str, ...]:
        return self.name, self.method, self.dataset


class SuiteRun(Stored):
    """The experiment that a suite last ran for one method, variant, dataset and cell of its grids."""

    suite: str  # the file's name, without its suffix
    method: str
    variant: str | None
    dataset: str
    cell: str  # as JSON
    settings: str  # a digest of the settings that the suite gave it
    rescored: bool
    id: str
    parent: str = ""  # the id of the experiment that a rescored one rescores
    dataset_as_given: str  # a name or a path
    seeds: int  # how many `run` asked for; 0 for `train`
    options: dict[str, str] = Field(default_factory=dict)  # what the command line changed

    @property
    def key(self) -> tuple[object, ...]:
        return self.suite, self.method, self.variant, self.dataset, self.cell, self.settings, self.rescored


class Names(Stored):
    """The content of names.json."""

    format: Literal[1] = 1
    pointers: list[Pointer] = Field(default_factory=list)
    suite_runs: list[SuiteRun] = Field(default_factory=list)

    def including(self, pointers: Sequence[Pointer], suite_runs: Sequence[SuiteRun]) -> "Names":
        """Returns a copy with these entries added. Each replaces an existing entry with the same key."""
        return Names(
            pointers=list({pointer.key: pointer for pointer in (*self.pointers, *pointers)}.values()),
            suite_runs=list({run.key: run for run in (*self.suite_runs, *suite_runs)}.values()),
        )


def read_names(runs: Path) -> Names:
    """Reads names.json from a runs folder. If there is no such file, there are no names."""
    path = runs / NAMES
    if not path.exists():
        return Names()
    try:
        return Names.model_validate_json(read_text(path))
    except ValidationError:
        raise UserError(
            f"{path} is damaged, or is from a later release. Move it away, and repeat your `run` commands. "
            "They give the names again, and train nothing that is done."
        ) from None


def move_names(runs: Path, pointers: Sequence[Pointer], suite_runs: Sequence[SuiteRun]) -> None:
    """Stores these entries in names.json.

    The lock keeps two commands from losing each other's names. Readers need no lock, as the file is replaced
    atomically.
    """
    stored = read_names(runs)
    if stored.including(pointers, suite_runs) == stored:
        return
    try:
        with Lock(runs / f"{NAMES}.lock", "writing the names of experiments"):
            names = read_names(runs).including(pointers, suite_runs)
            write_atomically(runs / NAMES, names.model_dump_json(indent=1))
    except OSError as error:  # a finished sweep can still print its table from a folder that is read-only
        log.warning(f"The names in {runs / NAMES} stay as they were: {error.strerror}.")
