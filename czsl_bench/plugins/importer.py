"""Imports a method's modules from its snapshot instead of the disk. Tracebacks still name the real files."""

import importlib
import importlib.util
import linecache
import os
import sys
import tempfile
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from czsl_bench.errors import UserError
from czsl_bench.plugins.opened_files import FileChanged, OpenedFiles, changed, is_users
from czsl_bench.plugins.snapshot import Snapshot, file_digest


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: Path, real_path: Path, content: bytes) -> None:
        super().__init__(name, str(path))
        self.real_path = str(real_path)
        self.content = content

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self.content)

    def get_code(self, fullname: str) -> CodeType:
        lines = [f"{line}\n" for line in self.get_source(fullname).removesuffix("\n").split("\n")]
        linecache.cache[self.real_path] = (len(self.content), None, lines, self.real_path)  # for pdb and tracebacks
        return compile(self.content, self.real_path, "exec", dont_inherit=True)


class Importer:
    """A finder on sys.meta_path that imports one snapshot as the top-level module `top`."""

    def __init__(self, top: str, snapshot: Snapshot, copies: Iterable[Path]) -> None:
        self.top = top
        self.snapshot = snapshot
        self.place = self._place(copies)
        self.opened = OpenedFiles(snapshot, self.place)
        self._imported: set[str] = set()
        self._modules_before: set[str] = set()  # the modules that were loaded when this importer became active
        self._search_path: list[str] = []  # what the method has added to sys.path
        self._helpers: dict[str, ModuleType] = {}  # modules from that path, set aside while another method is active

    def _place(self, copies: Iterable[Path]) -> Path:
        """Returns the folder that `__file__` points to: the real one, unless it is missing or its data has changed."""
        snapshot = self.snapshot
        if not snapshot.is_folder:
            return snapshot.root
        if found := next((folder for folder in (snapshot.home, *copies) if snapshot.data_is_in(folder)), None):
            return found
        if absent := snapshot.digests.keys() - snapshot.contents.keys():
            raise UserError(
                f"The data files of {snapshot.home} have changed since this experiment was planned, or are not on this "
                f"node ({min(absent)} and others). Install the same package on every node, and run the command again."
            )
        self._scratch = tempfile.TemporaryDirectory(prefix="czsl-method-")
        folder = Path(self._scratch.name, snapshot.home.name)
        snapshot.write(folder)
        return folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, *below = name.split(".")
        if top != self.top:
            return None
        files = ["/".join([*below, "__init__.py"]), "/".join(below) + ".py"]
        if not self.snapshot.is_folder:
            files = [] if below else [self.snapshot.home.name]
        for file in files:
            if file in self.snapshot.contents:
                location = self.place / file
                loader = _Loader(name, location, self.snapshot.root / file, self.snapshot.contents[file])
                return importlib.util.spec_from_file_location(name, location, loader=loader)
        return None

    def import_module(self, name: str) -> ModuleType:
        """Imports one of the snapshot's modules, and notes the folders that it adds to sys.path."""
        self._activate()
        if name in self._imported and name in sys.modules:
            return sys.modules[name]
        before = list(sys.path)
        try:
            importlib.invalidate_caches()
            module = importlib.import_module(name)
        finally:
            added = [folder for folder in sys.path if folder not in before]
            self._search_path += [folder for folder in added if is_users(Path(os.path.abspath(folder)))]
        self._imported.add(name)
        return module

    def _is_helper(self, name: str, file: str) -> bool:
        """Returns whether this method imported the module from the user's files, so another method must not get it."""
        return name not in self._modules_before and is_users(Path(os.path.abspath(file)))

    def _activate(self) -> None:
        """Swaps in this method's search path and helper modules, in place of those of the last active method.

        Two methods may each have a module `helper` on their own path, or may be two versions of one package.
        """
        global _current
        if _current is self:
            return
        if _current:
            _current._deactivate()
        _current = self
        self._modules_before = set(sys.modules)
        sys.path[:0] = self._search_path
        sys.modules.update(self._helpers)
        if self in sys.meta_path:
            return
        for other in [finder for finder in sys.meta_path if isinstance(finder, Importer) and finder.top == self.top]:
            other._withdraw()
        if self.top in sys.modules:  # the package is already imported from the disk, and a second import may fail
            files = {self.place / name: wanted for name, wanted in self.snapshot.digests.items()}
            if edited := [path for path, wanted in files.items() if file_digest(path) != wanted]:
                _current = None
                raise FileChanged(edited)
        sys.meta_path.insert(0, self)

    def _deactivate(self) -> None:
        sys.path[:] = [folder for folder in sys.path if folder not in self._search_path]
        folders = tuple(os.path.abspath(folder) + os.sep for folder in self._search_path)
        self._helpers = {
            name: sys.modules.pop(name)
            for name, module in list(sys.modules.items() if folders else ())
            if (file := _file_of(module)) and os.path.abspath(file).startswith(folders) and self._is_helper(name, file)
        }

    def _withdraw(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            for name in [name for name in sys.modules if name.partition(".")[0] == self.top]:
                del sys.modules[name]


def _file_of(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would import on getattr
    return file if isinstance(file, str) and os.path.isfile(file) else None


_importers: dict[str, Importer] = {}
_current: Importer | None = None


def importer_of(top: str, snapshot: Snapshot, copies: Iterable[Path]) -> Importer:
    """Returns the snapshot's importer. `copies` are other folders that may hold its files, searched only if needed."""
    if snapshot.key + top not in _importers:
        _importers[snapshot.key + top] = Importer(top, snapshot, copies)
    return _importers[snapshot.key + top]


def forget_if_stale(top: str, snapshot: Snapshot) -> None:
    """Unloads a method if files that its code has read have changed, so that the next import reads them again."""
    global _current
    importer = _importers.get(snapshot.key + top)
    if importer and (changed(importer.opened.digests, snapshot.root) or not snapshot.data_is_in(importer.place)):
        if importer is _current:
            importer._deactivate()
            _current = None
        importer._withdraw()
        del _importers[snapshot.key + top]
