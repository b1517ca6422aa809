"""The layout of the runs folder."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from czsl_bench.errors import UserError
from czsl_bench.files import read_text, write_atomically
from czsl_bench.records.formats import RESULT, Run
from czsl_bench.records.io import read_run, reads_of
from czsl_bench.records.scanning import PLAN, stored_files
from czsl_bench.records.seed_folder import SeedFolder

ORIGIN = "origin.json"  # beside the seeds' folders


def file_name(name: str) -> str:
    """Returns a name in a form that is safe as the name of a file or a folder."""
    return re.sub(r"[^\w+.-]", "_", name).lstrip(".")[:100] or "_"


@dataclass(frozen=True)
class Origin:
    """The paths of a run's inputs on this machine. They are stored apart from the record, which holds no path."""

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
        """Reads origin.json from an experiment's folder. Without that file, the names in the record are used."""
        path = folder / ORIGIN
        if not path.exists():
            return cls(run.dataset, run.method, run.settings.protocol.backbone)
        try:
            return cls(**json.loads(read_text(path)))
        except (ValueError, TypeError):
            raise UserError(f"{path} is damaged. Delete it, and name the dataset with --data.") from None


@dataclass(frozen=True)
class StoredExperiment:
    """An experiment's folder, with the header that says which experiment it holds."""

    run: Run  # its plan, or any of its seeds
    folder: Path  # the folder that holds the seeds' folders
    finished: Sequence[Path] = ()  # the folders of its finished seeds, wherever they are

    def reads(self) -> dict[str, str]:
        """Returns the digests of the undeclared files that its finished seeds read."""
        records = [(SeedFolder(folder).record(), folder) for folder in self.finished]
        return {name: found for record, folder in records if record for name, found in reads_of(record, folder).items()}


class RunsFolder:
    """Finds each seed's folder: RUNS/DATASET/METHOD-ID/seed-N, or wherever under RUNS a finished seed was copied."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        # The finished seeds' folders, by the name of the experiment's folder and then by their own name.
        self._finished = defaultdict[str, dict[str, Path]](dict)
        self._headers: dict[Path, Path] = {}  # a file for each experiment, by its folder
        # Only the paths are collected here, because planning reads just the records that it needs.
        for path in stored_files(self.root):
            folder = path.parent
            if path.name == RESULT:
                self._finished[folder.parent.name][folder.name] = folder
                self._headers.setdefault(folder.parent, path)
            elif path.name == PLAN:
                self._headers[folder] = path

    def experiments_of(self, method: str) -> Iterator[StoredExperiment]:
        """Yields each experiment of this method that has been started."""
        for folder, path in self._headers.items():
            if folder.name.rpartition("-")[0] == file_name(method):
                with suppress(UserError):  # the sweep reports damage, where it matters
                    yield self.stored_experiment(read_run(Run, path), folder)

    def stored_experiment(self, run: Run, folder: Path) -> StoredExperiment:
        seeds = self._finished[folder.name]
        return StoredExperiment(run, folder, [seeds[name] for name in seeds if re.fullmatch(r"seed-\d+", name)])

    def experiment(self, run: Run) -> Path:
        """Returns the usual folder of the run's experiment."""
        return self.root / file_name(run.dataset) / f"{file_name(run.method)}-{run.identity()}"

    def seed(self, run: Run, seed: int) -> SeedFolder:
        """Returns the folder in which the seed has finished, or otherwise its usual folder."""
        usual = self.experiment(run) / f"seed-{seed}"
        return SeedFolder(self._finished[usual.parent.name].get(usual.name, usual))
