"""Where a run's files lie, and what they say about its state."""

import fcntl
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from filelock import FileLock

from czsl_bench.errors import UserError
from czsl_bench.files import read_text, write_atomically
from czsl_bench.records.formats import FAILURE, RESULT, Record, Run
from czsl_bench.records.io import read_run, reads_of
from czsl_bench.records.migrations import ledger_reads
from czsl_bench.records.scanning import folders_under

State = Literal["done", "outdated", "running", "failed", "interrupted", "missing"]
PLAN, ORIGIN = "plan.json", "origin.json"  # beside the seeds' folders


def file_name(name: str) -> str:
    return re.sub(r"[^\w+.-]", "_", name).lstrip(".")[:100] or "_"


@dataclass(frozen=True)
class SeedProgress:
    epoch: int
    epochs: int
    loss: float | None
    val_auc: float | None
    seconds_left: float | None


@dataclass(frozen=True)
class Origin:
    """Where this machine had a run's inputs. It is kept out of the record, which holds no path."""

    dataset: str
    method: str
    backbone: str
    words: Sequence[str] = ()
    target: str = ""  # a packaged method's entry point
    files: dict[str, str] = field(default_factory=dict)  # the method's side files, by their names in the record

    def save(self, folder: Path) -> None:
        write_atomically(folder / ORIGIN, json.dumps(asdict(self), indent=1))

    @classmethod
    def of(cls, run: Run, folder: Path) -> "Origin":
        path = folder / ORIGIN
        if not path.exists():
            return cls(run.dataset, run.method, run.settings.protocol.backbone)
        try:
            return cls(**json.loads(read_text(path)))
        except (ValueError, TypeError):
            raise UserError(f"{path} is damaged. Delete it, and name the dataset with --data.") from None


@dataclass(frozen=True)
class StoredRow:
    run: Run  # its plan, or any of its seeds
    folder: Path  # the one above its seeds'
    finished: Sequence[Path] = ()  # the folders of its seeds that have a record, wherever they lie

    def reads_by_seed(self) -> Iterator[tuple[int, dict[str, str]]]:
        if not self.finished and (ledger := ledger_reads(self.folder)):
            yield from ((int(path.parent.name[5:]), ledger) for path in self.folder.glob("seed-*[0-9]/checkpoint.*"))
        for folder in self.finished:
            with suppress(UserError):  # the sweep reports damage
                yield (record := read_run(Record, folder / RESULT)).seed, reads_of(record, folder)

    def reads(self) -> dict[str, str]:
        return {name: found for _, reads in self.reads_by_seed() for name, found in reads.items()}


@dataclass(frozen=True)
class SeedFolder:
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

    def summary(self, part: str) -> Path:
        return self.path / f"{part}.npz"

    def lock(self) -> FileLock:
        """Held while the seed trains. The system frees it when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / "lock")

    def is_done(self) -> bool:
        """A record that cannot be read is left for the sweep to set aside or refuse."""
        with suppress(UserError):
            return not read_run(Record, self.result).marks.outdated
        return self.result.exists()

    def state(self) -> State:
        if self.result.exists():
            return "done" if self.is_done() else "outdated"
        try:
            with (self.path / "lock").open("rb") as file:  # FileLock would need to write
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return "running"
        except OSError:
            pass
        return "failed" if self.failure.exists() else "interrupted" if self.checkpoint.exists() else "missing"

    def write_progress(self, progress: SeedProgress) -> None:
        scratch = self.path / ".progress.partial"
        scratch.write_text(json.dumps(asdict(progress)))
        scratch.replace(self.path / "progress.json")

    def read_progress(self) -> SeedProgress | None:
        try:
            return SeedProgress(**json.loads((self.path / "progress.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def clear_scratch(self) -> None:
        for path in [*self.path.glob(".*.partial"), self.path / "progress.json"]:
            path.unlink(missing_ok=True)


class RunsFolder:
    """RUNS/dataset/method-identity/seed-N, or wherever under RUNS a finished seed has been copied to."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self._finished: dict[str, dict[str, Path]] = defaultdict(
            dict
        )  # by the names of the row's and the seed's folder
        self._headers: dict[Path, Path] = {}  # a file for each row, by the row's folder
        for folder, files in folders_under(self.root):
            if RESULT in files:
                self._finished[folder.parent.name][folder.name] = folder
                self._headers.setdefault(folder.parent, folder / RESULT)
            elif PLAN in files:
                self._headers[folder] = folder / PLAN

    def rows_of(self, method: str) -> Iterator[StoredRow]:
        """Each row of this method that has been started."""
        for folder, path in self._headers.items():
            if folder.name.rpartition("-")[0] == file_name(method):
                with suppress(UserError):  # the sweep reports damage, where it matters
                    yield self.row(read_run(Run, path), folder)

    def row(self, run: Run, folder: Path) -> StoredRow:
        seeds = self._finished[folder.name]
        return StoredRow(run, folder, [seeds[name] for name in seeds if re.fullmatch(r"seed-\d+", name)])

    def experiment(self, run: Run) -> Path:
        return self.root / file_name(run.dataset) / f"{file_name(run.method)}-{run.identity()}"

    def seed(self, run: Run, seed: int) -> SeedFolder:
        usual = self.experiment(run) / f"seed-{seed}"
        return SeedFolder(self._finished[usual.parent.name].get(usual.name, usual))
