"""The folder of one seed: its files, its lock and its state."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from czsl_bench.errors import UserError
from czsl_bench.files import Lock
from czsl_bench.records.formats import FAILURE, RESULT, Record
from czsl_bench.records.io import read_run
from czsl_bench.system import try_lock

State = Literal["done", "outdated", "running", "failed", "interrupted", "missing"]


@dataclass(frozen=True)
class SeedProgress:
    """The progress of a seed that is being trained, as progress.json stores it."""

    epoch: int
    epochs: int
    loss: float | None
    val_auc: float | None
    seconds_left: float | None


@dataclass(frozen=True)
class SeedFolder:
    """The folder of one seed."""

    path: Path

    @property
    def result(self) -> Path:
        return self.path / RESULT

    @property
    def failure(self) -> Path:
        return self.path / FAILURE

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    def summary(self, split_name: str) -> Path:
        """Returns the path of the score summary of val or test."""
        return self.path / f"{split_name}.npz"

    def lock(self) -> Lock:
        """Returns the lock that is held while the seed trains. The system frees it if its holder dies."""
        return Lock(self.path / "lock", f"working on the seed in {self.path}")

    def record(self) -> Record | None:
        """Returns the seed's record, unless it is missing, damaged or outdated."""
        with suppress(UserError):
            record = read_run(Record, self.result)
            return None if record.marks.outdated else record
        return None

    def set_aside(self) -> None:
        """Renames the record and the model, so that the seed counts as missing and nothing is lost."""
        for path in (self.result, self.model):
            if path.exists():
                path.replace(path.with_suffix(".outdated"))

    def is_done(self) -> bool:
        """Returns whether the seed has a current record.

        A record that cannot be read counts as done here. The sweep later sets it aside or refuses it.
        """
        with suppress(UserError):
            return not read_run(Record, self.result).marks.outdated
        return self.result.exists()

    def state(self) -> State:
        if self.result.exists():
            return "done" if self.is_done() else "outdated"
        with suppress(OSError), (self.path / "lock").open("rb") as file:
            if not try_lock(file.fileno(), shared=True):
                return "running"
        if self.failure.exists():
            return "failed"
        return "interrupted" if self.checkpoint.exists() else "missing"

    def write_progress(self, progress: SeedProgress) -> None:
        scratch = self.path / ".progress.partial"
        scratch.write_text(json.dumps(asdict(progress)))
        with suppress(PermissionError):  # Windows refuses this while another command is reading the file
            scratch.replace(self.path / "progress.json")

    def read_progress(self) -> SeedProgress | None:
        try:
            return SeedProgress(**json.loads((self.path / "progress.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def clear_scratch(self) -> None:
        """Deletes the progress file and any half-written files."""
        for path in [*self.path.glob(".*.partial"), self.path / "progress.json"]:
            with suppress(FileNotFoundError, PermissionError):
                path.unlink()
