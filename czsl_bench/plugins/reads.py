"""What a method's own code reads without having declared it: files, listings of folders, and environment variables.

There is one rule. These are listed in a seed's record, and if one has changed, that seed is not done.

A name is `$VARIABLE`, or a path, with a `/` at its end for a listing. A path is absolute, or starts from the working
folder with `./`, or else starts from the method's own folder.
"""

import functools
import importlib.util
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from czsl_bench.errors import UserError, some
from czsl_bench.files import digest
from czsl_bench.plugins import registry
from czsl_bench.plugins.snapshot import Snapshot, file_digest

ABSENT = "absent"
HOW_TO_DECLARE = (
    "To give each value a row of its own, declare it: a file or folder as a Path in the method's Config, a variable as "
    "a setting, and a module as a file in the method's folder."
)
_HARNESS = (f"{Path(__file__).parents[1]}{os.sep}", linecache.__file__)
_SYSTEM = ("/dev", "/etc", "/proc", "/sys", "/usr/include", "/usr/lib", "/usr/local/cuda", "/usr/share")
_IN_HOME = (".cache", ".config", ".local", ".netrc", ".nv", ".triton")
_CACHE_VARIABLES = ["XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"]
_CACHE_VARIABLES += ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MPLCONFIGDIR"]
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "__pycache__", "torchinductor_")  # how their names start
_SET_BY_LAUNCHERS = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "CUDA_VISIBLE_DEVICES", "OMP_", "SLURM_", "RAY_")
_BEHIND_ENVIRON = (os.getenv.__code__.co_filename, Mapping.get.__code__.co_filename)
# These raise no audit event: module, function, the place and name of its first path or key, and what it does to that.
_UNAUDITED = (
    ("torch", "save", 1, "f", "write"),
    ("safetensors.torch", "save_file", 1, "filename", "write"),
    *(
        (module, "safe_open", 0, "filename", "read")
        for module in ("safetensors", "safetensors.torch", "safetensors.numpy")
    ),
    *(("os.path", name, 0, "path", "look") for name in ("exists", "isfile", "isdir")),
    *(("pathlib", f"Path.{name}", 0, "self", "look") for name in ("exists", "is_file", "is_dir")),
    ("os", "_Environ.__getitem__", 1, "key", "get"),
    ("os", "_Environ.__setitem__", 1, "key", "set"),
    ("os", "_Environ.keys", 1, "", "get all"),
)


class FileChanged(UserError):
    def __init__(self, names: list[Any]) -> None:
        super().__init__(f"The method reads {some(names)}, which has changed since this run began. Restore it.")


def located(name: str, root: Path) -> Path:
    return Path(os.path.abspath(name if name.startswith("./") else root / name))


def present_digest(name: str, root: Path) -> str:
    if name.startswith("$"):
        return digest(os.environ[name[1:]]) if name[1:] in os.environ else ABSENT
    if os.path.isdir(path := located(name, root)):
        return digest(sorted(set(os.listdir(path)) - {"__pycache__"})) if name.endswith("/") else "a folder"
    return file_digest(path) or ABSENT


def changed(reads: Mapping[str, str], root: Path) -> list[str]:
    return [name for name, found in reads.items() if present_digest(name, root) != found]


@functools.cache
def _installation() -> tuple[Path, ...]:
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    return (*map(Path, (*_SYSTEM, *libraries, _HARNESS[0])), *registry.built_in_folders())


def is_users(path: Path) -> bool:
    """Not the system's, an installed library's, or in a library's cache."""
    caches = [Path(folder) for name in _CACHE_VARIABLES if (folder := os.environ.get(name))]
    caches += [Path.home() / name for name in _IN_HOME]
    if any(part.startswith(_LIBRARY_FOLDERS) for part in path.parts):
        return False
    return not any(path.is_relative_to(folder) for folder in (*_installation(), *caches))


class Recorder:
    """What one snapshot's code has read in this process, for whichever seed: it may have kept any of it in memory."""

    def __init__(self, snapshot: Snapshot, place: Path) -> None:
        self.snapshot, self.place = snapshot, place  # `place` is where the code finds its own files
        self.reads: dict[str, str] = {}
        self.modules: set[str] = set()  # the paths of the Python files among them
        self.expected: Mapping[str, str] = {}  # what a stored seed read
        self._written: set[str] = set()
        self._copying_at: object = None  # where the code copies the whole environment, which is to use none of it
        self._own = tuple(
            f"{home}{os.sep}" if snapshot.is_folder else str(snapshot.home) for home in (snapshot.home, place)
        )

    def start(self, expected: Mapping[str, str]) -> None:
        global _recorder
        _listen()
        _recorder, self.expected = self, expected
        if unlike := [name for name, found in self.reads.items() if expected.get(name, found) != found]:
            raise FileChanged(unlike)

    def caller(self, frame: FrameType | None, through_libraries: bool) -> FrameType | None:
        """The method's frame behind this one. There is none if the harness, or else any library, stands between."""
        while frame:
            file = frame.f_code.co_filename
            if file.startswith(self._own) or file in self.modules:
                return frame
            if file.startswith(_HARNESS) or not (through_libraries or file in _BEHIND_ENVIRON):
                return None
            frame = frame.f_back
        return None

    def variable(self, key: str, action: str, frame: FrameType) -> None:
        place = frame.f_code, frame.f_lasti
        if action == "get all":
            self._copying_at = place
        elif action == "set":
            self._written.add(f"${key}")
        elif place != self._copying_at and f"${key}" not in self._written and not key.startswith(_SET_BY_LAUNCHERS):
            self._note(f"${key}")

    def path(self, given: str, action: str) -> None:
        if given.endswith(".pyc") and action == "read":
            with suppress(ValueError):  # not one that Python itself wrote
                given = importlib.util.source_from_cache(given)
        path = Path(os.path.abspath(given))
        if path in (self.snapshot.home, self.place if self.snapshot.is_folder else None) or str(path) in self._written:
            return
        own = path.is_relative_to(self.place) and self.snapshot.digests.get(path.relative_to(self.place).as_posix())
        if action == "write":
            self._written.add(str(path))
            self.reads.pop(self._name(given, path), None)
        elif own and file_digest(path) != own:
            raise FileChanged([path])
        elif not own and is_users(path):
            self._note(self._name(given, path) + ("/" if action == "list" else ""))
            if path.suffix == ".py":
                self.modules.add(given)

    def _name(self, given: str, path: Path) -> str:
        if not os.path.isabs(given):
            return "./" + os.path.normpath(given)
        near = any(path.is_relative_to(folder) for folder in (self.snapshot.root.parent, Path.cwd()))
        return os.path.relpath(path, self.snapshot.root) if near else str(path)

    def _note(self, name: str) -> None:
        found = present_digest(name, self.snapshot.root)
        # The method may itself have added to a folder, so only a folder's first listing counts.
        earlier = self.reads.setdefault(name, found)
        if self.expected.get(name, earlier) != earlier or (earlier != found and not name.endswith("/")):
            raise FileChanged([name])


_recorder: Recorder | None = None


def _report(subject: object, action: str) -> None:
    frame = sys._getframe(1).f_back
    if not _recorder or (action == "list" and frame and "importlib" in frame.f_code.co_filename):
        return
    if caller := _recorder.caller(frame, through_libraries=action in ("read", "write", "list")):
        if action in ("get", "set", "get all"):
            _recorder.variable(str(subject), action, caller)
        elif isinstance(subject, str | bytes | os.PathLike):
            _recorder.path(os.fsdecode(subject), action)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        _report(arguments[0], "write" if arguments[2] & (os.O_CREAT | os.O_WRONLY) else "read")
    elif event in ("os.listdir", "os.scandir"):
        _report(arguments[0] or ".", "list")
    elif event in ("os.mkdir", "os.rename"):
        _report(arguments[event == "os.rename"], "write")


def _reporting(function: Callable[..., Any], place: int, keyword: str, action: str) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        _report(arguments[place] if len(arguments) > place else keywords.get(keyword), action)
        return function(*arguments, **keywords)

    return wrapper


@functools.cache
def _listen() -> None:
    """Once for a process, as an audit hook cannot be taken away. Built-in methods never come here."""
    modules = {name: importlib.import_module(name) for name, *_ in _UNAUDITED}
    for name, function, *described in _UNAUDITED:
        *above, last = function.split(".")
        owner = functools.reduce(getattr, above, modules[name])
        setattr(owner, last, _reporting(getattr(owner, last), *described))  # type: ignore[arg-type]
    sys.addaudithook(_audit)
