"""Deletes an experiment, or one seed of it."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from czsl_bench.errors import UserError
from czsl_bench.records.formats import FAILURE, RESULT
from czsl_bench.records.result_set import ResultSet, title
from czsl_bench.records.run_argument import Selection
from czsl_bench.records.scanning import PLAN, scan
from czsl_bench.records.seed_folder import SeedFolder


def _paths_of(selection: Selection) -> Iterator[Path]:
    """Yields the paths to delete.

    A whole folder is deleted only if it has a name that czsl-bench gave it. In any other folder, only the record is.
    """
    result = selection.result
    seed = selection.seed
    named = selection.path
    if named and not result.files:  # the folder of a seed that has no record yet
        yield named
    for file, run in result.files.items():
        folder = file.parent if file.name == PLAN else file.parent.parent
        is_its_own = folder.name.endswith(f"-{result.identity}") and len(scan(folder).experiments) == 1
        if named and file.name not in (PLAN, RESULT, FAILURE):
            yield file
        elif named in (file, file.parent) and file.name != PLAN:
            yield file.parent if file.parent.name.startswith("seed-") else file
        elif is_its_own:
            yield folder if seed is None else folder / f"seed-{seed}"
        elif seed is None or (seed == run.seed and file.name != PLAN):
            yield file.parent if file.parent.name == f"seed-{run.seed}" else file


def _link_above(path: Path, root: Path) -> Path | None:
    return next((folder for folder in path.parents if root in folder.parents and folder.is_symlink()), None)


def _dependants(selection: Selection) -> list[ResultSet]:
    """Returns the experiments that derive from the selected one, directly or through others."""
    found: list[ResultSet] = []
    parents = {selection.result.identity}
    while children := [
        result
        for result in selection.others
        if result.run.parent and result.run.parent.id in parents and result not in found
    ]:
        found += children
        parents |= {child.identity for child in children}
    return found


@dataclass(frozen=True)
class Removal:
    """What `czsl-bench remove` is about to delete."""

    title: str
    paths: list[Path]
    finished_seeds: int
    left: list[Path]  # copies that are kept, because they are behind a link and so may be someone else's
    dependants: list[ResultSet]  # the experiments that were derived from this one's weights

    @classmethod
    def of(cls, selection: Selection, runs: Path) -> "Removal":
        """Plans the removal. Raises UserError if there is nothing that may be deleted."""
        result = selection.result
        seed = selection.seed
        root = runs.absolute()
        if selection.path and not selection.path.is_relative_to(root):
            root = selection.path.parent
        found = sorted({path for path in _paths_of(selection) if path.exists()})
        if not found:
            raise UserError(f"{title(result.run)} has no seed {seed}. `czsl-bench status` shows its seeds.")
        left = [path for path in found if _link_above(path, root)]
        if left == found:
            raise UserError(
                f"{left[0]} lies behind the link {_link_above(left[0], root)}, and `remove` follows no link. "
                f"If it is yours to delete, give its real path: {left[0].resolve()}"
            )
        paths = [path for path in found if path not in left]
        finished = {
            run.seed
            for file, run in result.files.items()
            if file.name == RESULT and any(file.is_relative_to(path) for path in paths)
        }
        name = title(result.run) if seed is None else f"{title(result.run)}, seed {seed}"
        return cls(name, paths, len(finished), left, _dependants(selection))

    @property
    def bytes(self) -> int:
        files = [file for path in self.paths if not path.is_symlink() for file in (path, *path.rglob("*"))]
        return sum(file.lstat().st_size for file in files if file.is_file())

    @property
    def _folders(self) -> list[Path]:
        return [path for path in self.paths if path.is_dir() and not path.is_symlink()]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as locks:
            for folder in [folder for path in self._folders for folder in (path, *path.glob("seed-*"))]:
                try:
                    if folder.name.startswith("seed-") and folder.is_dir() and not folder.is_symlink():
                        locks.enter_context(SeedFolder(folder).lock().acquire(timeout=0))
                except Timeout:
                    raise UserError(
                        f"{folder} is being trained, so nothing was removed. Stop that command, or wait for it."
                    ) from None
            yield

    def require_idle(self) -> None:
        """Raises UserError if one of the seeds is being trained."""
        with self._locked():
            pass

    def carry_out(self) -> None:
        """Deletes the paths. For a symbolic link, only the link is deleted."""
        with self._locked():
            for path in self.paths:
                if path.is_symlink() or path.is_file():
                    path.unlink()
                    continue
                for record in [*path.glob(RESULT), *path.glob(f"seed-*/{RESULT}")]:
                    if record.parent == path or not record.parent.is_symlink():
                        record.unlink()  # first, so that an interrupted removal leaves no seed that counts as done
                shutil.rmtree(path, ignore_errors=True)
        for path in self.paths:
            if path.exists():  # NFS keeps a file, here a lock, for as long as it is open
                shutil.rmtree(path)
