"""Lists the user's files that a method opens without having declared them.

The method's probe can miss a small edit to a large file, so a seed's record also has these files' digests. Python's
audit hook reports each `open`. The hook patches nothing, and is installed only in a process that plans or trains seeds.

A file's name is an absolute path, a path from the working folder that starts with `./`, or a path from the method's
folder. It has forward slashes on every system.
"""

import functools
import importlib.util
import linecache
import os
import sys
import sysconfig
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from czsl_bench.errors import UserError, list_names
from czsl_bench.files import digest
from czsl_bench.plugins import registry
from czsl_bench.plugins.snapshot import Snapshot, file_digest
from czsl_bench.system import SYSTEM_FOLDERS

ABSENT = "absent"
_HARNESS = (f"{Path(__file__).parents[1]}{os.sep}", linecache.__file__)
# A folder whose name starts with one of these belongs to a library.
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "__pycache__", "torchinductor_", ".triton", "models--")


class FileChanged(UserError):
    """A file that the method reads has changed during a run."""

    def __init__(self, names: list[Any]) -> None:
        super().__init__(f"The method reads {list_names(names)}, which has changed since this run began. Restore it.")


def located(name: str, root: Path) -> Path:
    """Returns the absolute path for a name in a record's `reads`. `root` is the method's folder."""
    return Path(os.path.abspath(name if name.startswith("./") else root / name))


def changed(reads: Mapping[str, str], root: Path) -> list[str]:
    """Returns the names among a record's `reads` that now have another digest."""
    return [
        name
        for name, found in reads.items()
        if _present_digest(name, root) != found and file_digest(located(name, root), exact=True) != found
    ]


def still_exists(name: str, root: Path) -> bool:
    """Returns whether the file or the environment variable with this name in `reads` exists."""
    return name[1:] in os.environ if name.startswith("$") else located(name, root).exists()


def _present_digest(name: str, root: Path) -> str:
    """Returns the current digest for a name. Formats 2 and 3 also list variables (`$NAME`) and folders (`NAME/`)."""
    if name.startswith("$"):
        return digest(os.environ[name[1:]]) if name[1:] in os.environ else ABSENT
    path = located(name, root)
    if path.is_dir():
        return digest(sorted(set(os.listdir(path)) - {"__pycache__"})) if name.endswith("/") else "a folder"
    return file_digest(path) or ABSENT


@functools.cache
def _installation() -> tuple[Path, ...]:
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    return (*map(Path, (*SYSTEM_FOLDERS, *libraries, _HARNESS[0])), *registry.built_in_folders())


def is_users(path: Path) -> bool:
    """Returns whether a path belongs to the user, and not to the system or an installed library."""
    if any(part.startswith(_LIBRARY_FOLDERS) for part in path.parts):
        return False
    return not any(path.is_relative_to(folder) for folder in _installation())


class OpenedFiles:
    """The files that one method's code has opened in this process."""

    def __init__(self, snapshot: Snapshot, place: Path) -> None:
        self.snapshot = snapshot
        self.place = place  # the folder in which the code finds its own files
        self.digests: dict[str, str] = {}
        self._started_ns = 0
        self._code = {f"{snapshot.home}{os.sep}" if snapshot.is_folder else str(snapshot.home)}

    def watch(self) -> None:
        """Starts to list the files that this method opens."""
        global _watched
        _install_hook()
        _watched = self
        self._started_ns = time.time_ns()

    def remaining(self) -> dict[str, str]:
        """Returns the digests of the listed files that still exist. The others were temporary."""
        return {name: found for name, found in self.digests.items() if located(name, self.snapshot.root).is_file()}

    def is_called_by_method(self, frame: FrameType | None) -> bool:
        """Returns whether the method's code called this frame, with no frame of the harness in between."""
        code = tuple(self._code)
        while frame and not frame.f_code.co_filename.startswith(_HARNESS):
            if frame.f_code.co_filename.startswith(code):
                return True
            frame = frame.f_back
        return False

    def note(self, given: str, is_written: bool) -> None:
        """Records that a file was opened. Raises FileChanged if it is one of the method's own and has changed."""
        if given.endswith(".pyc") and not is_written:
            with suppress(ValueError):  # not one that Python itself wrote
                given = importlib.util.source_from_cache(given)
        path = Path(os.path.abspath(given))
        if path == self.snapshot.home or not is_users(path):
            return
        name = self._name(given, path)
        if is_written:
            self.digests.pop(name, None)
        elif path.is_file() and self._is_own(path):
            if file_digest(path) != self.snapshot.digests[path.relative_to(self.place).as_posix()]:
                raise FileChanged([path])
        elif path.is_file() and path.stat().st_mtime_ns < self._started_ns:  # a newer file is the seed's own output
            self.digests.setdefault(name, file_digest(path) or ABSENT)
            if path.suffix == ".py":
                self._code.add(given)

    def _is_own(self, path: Path) -> bool:
        return path.is_relative_to(self.place) and path.relative_to(self.place).as_posix() in self.snapshot.digests

    def _name(self, given: str, path: Path) -> str:
        if not Path(given).anchor:
            return "./" + Path(os.path.normpath(given)).as_posix()
        root = self.snapshot.root
        is_near = path.drive == root.drive and any(path.is_relative_to(folder) for folder in (root.parent, Path.cwd()))
        return (Path(os.path.relpath(path, root)) if is_near else path).as_posix()


_watched: OpenedFiles | None = None


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or _watched is None:
        return
    path, _, flags = arguments
    if isinstance(path, str | bytes | os.PathLike) and _watched.is_called_by_method(sys._getframe().f_back):
        _watched.note(os.fsdecode(path), is_written=bool(flags & (os.O_CREAT | os.O_WRONLY)))


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)
