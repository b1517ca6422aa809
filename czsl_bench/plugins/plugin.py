"""Imports a method, in the driver or on any rank, and formats its errors."""

import dataclasses
import importlib
import sys
import traceback
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from czsl_bench.api import Method
from czsl_bench.config.values import allow_infinite_defaults
from czsl_bench.errors import UserError
from czsl_bench.files import write_atomically
from czsl_bench.plugins.importer import Importer, forget_if_stale, importer_of
from czsl_bench.plugins.opened_files import FileChanged
from czsl_bench.plugins.registry import BUILT_IN, Entry, built_in_modules, module_path
from czsl_bench.plugins.snapshot import Snapshot

KEPT_SOURCE = "source"  # a subfolder of an experiment's folder


class NoMethod(UserError):
    """A Python file defines no subclass of Method."""


@dataclass(frozen=True)
class Plugin:
    """A method's code. It includes the files' contents, so every node runs exactly the code that was hashed."""

    name: str
    path: Path  # the file that defines the method
    target: str  # an entry point's "module" or "module:Class"; empty for a loose file or a folder
    source: str  # a digest of the code; a built-in method's id uses its version instead
    built_in: bool
    snapshot: Snapshot = field(hash=False, repr=False)
    copied_from: Path | None = None  # the copy in an experiment's folder, if the code was read from there
    experiment_folder: Path | None = None  # it may have a copy of the files

    @classmethod
    def read(cls, entry: Entry, skipped: Collection[Path] = ()) -> "Plugin":
        """Reads a method's files. The folders in `skipped`, such as paths.runs, are left out even if inside it."""
        assert entry.path is not None
        built_in = entry.package == BUILT_IN
        home = entry.path.parent if entry.is_folder else entry.path
        if entry.package and not built_in:
            levels = entry.target.partition(":")[0].count(".")  # how far the file is below its top-level package
            if entry.path.name == "__init__.py":
                levels += 1
            home = entry.path.parents[levels - 1] if levels else entry.path
        snapshot = Snapshot.of_folder(home, bool(entry.package), skipped) if home.is_dir() else Snapshot.of_file(home)
        plugin = cls(entry.name, entry.path, entry.target, snapshot.code, built_in, snapshot)
        forget_if_stale(plugin._top, snapshot)
        return plugin

    def as_if_at(self, path: Path) -> "Plugin":
        """Returns a copy of this plugin that behaves as if its code were at `path`."""
        snapshot = dataclasses.replace(self.snapshot, home=path.parent if self.snapshot.is_folder else path)
        plugin = dataclasses.replace(self, path=path, snapshot=snapshot)
        forget_if_stale(plugin._top, snapshot)
        return plugin

    @property
    def home(self) -> Path:
        """The file, or the folder, that holds the user's own code."""
        return self.snapshot.home

    @property
    def text(self) -> str:
        """The source of the file that defines the method."""
        return self.snapshot.contents[self.path.relative_to(self.snapshot.root).as_posix()].decode()

    @property
    def _module(self) -> str:
        return self.target.partition(":")[0] or f"czsl_plugin_{self.snapshot.key}"

    def built_in_lineage(self) -> dict[str, int]:
        """Returns the versions of the built-in methods that this method is or inherits from, nearest first."""
        names = built_in_modules()
        return {
            names[kind.__module__]: kind.version
            for kind in self.load().__mro__
            if kind.__module__ in names and issubclass(kind, Method)
        }

    def versions(self) -> tuple[int, int | None]:
        """Returns the method's version, and its built-in parent's version if the method overrides that, or None."""
        method = self.load()
        owner = next(kind for kind in method.__mro__ if "version" in vars(kind))
        hides = owner is not Method and owner.__module__ not in built_in_modules()
        return method.version, next(iter(self.built_in_lineage().values()), None) if hides else None

    @property
    def _top(self) -> str:
        return self._module.partition(".")[0]

    def load(self) -> type[Method]:
        """Imports the method and returns its class. Raises UserError if that fails."""
        class_name = self.target.partition(":")[2]
        try:
            module = self._import()
            found = [getattr(module, class_name)] if class_name else _defined_in(module)
        except (Exception, SystemExit) as error:
            raise UserError(f"The method '{self.name}' cannot be loaded:\n{self.explain(error)}") from None
        if len(found) != 1 or not (isinstance(found[0], type) and issubclass(found[0], Method)):
            names = ", ".join(getattr(item, "__name__", repr(item)) for item in found) or "none"
            message = f"{self.path} must define one subclass of czsl_bench.api.Method; it has: {names}."
            raise UserError(message) if found else NoMethod(message)
        allow_infinite_defaults(found[0].Config)
        return found[0]

    def _import(self) -> types.ModuleType:
        if not self.built_in:
            return self._importer().import_module(self._module)
        if self._module not in sys.modules:  # an editable install can change under a sweep
            path = module_path(self._module) or self.path
            if Snapshot.of_file(path).code != self.snapshot.code:
                raise FileChanged([path])
        return importlib.import_module(self._module)

    def _importer(self) -> Importer:
        return importer_of(self._top, self.snapshot, self._copies())

    def _copies(self) -> Iterator[Path]:
        if self.target and (installed := module_path(self._top)):  # another node may have it at another path
            yield installed.parent
        if self.experiment_folder:
            yield self.kept_in(self.experiment_folder)

    def watch_opened_files(self) -> None:
        """Starts to list the files that the method opens.

        Call it before the method is imported, and never in a user's process, because an audit hook cannot be removed.
        """
        if not self.built_in:
            self._importer().opened.watch()

    def opened_files(self) -> dict[str, str]:
        """Returns the digests of the files, other than its own, that its code has opened in this process."""
        return {} if self.built_in else self._importer().opened.remaining()

    def kept_in(self, experiment_folder: Path) -> Path:
        """Returns the path of the source's copy in an experiment's folder."""
        loose_file = not (self.target or self.snapshot.is_folder)
        return experiment_folder / self.home.name if loose_file else experiment_folder / KEPT_SOURCE / self.home.name

    def keep(self, experiment_folder: Path) -> None:
        """Copies the source into an experiment's folder, unless a copy is already there."""
        path = self.kept_in(experiment_folder)
        if self.built_in or path.exists():
            return
        if self.snapshot.is_folder:
            self.snapshot.write(path)
        else:
            write_atomically(path, self.text)

    def explain(self, error: BaseException) -> str:
        """Formats an error with the plugin's own frames, or with all frames if it arose outside the plugin."""
        if isinstance(error, UserError):
            return str(error)
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(self.home)]
        shown = own if own or isinstance(error, SyntaxError | NotImplementedError) else frames
        lines = [*traceback.format_list(shown), *traceback.format_exception_only(error), self._hint(error)]
        return "".join(lines).rstrip()

    def _hint(self, error: BaseException) -> str:
        if self.target or not isinstance(error, ImportError):
            return ""
        sibling = error.name and any((self.snapshot.root / f"{error.name}{end}").exists() for end in ("", ".py"))
        if self.snapshot.is_folder:
            return f"Import it as a part of the folder: `from . import {error.name}`." if sibling else ""
        if sibling or "relative import" in str(error):
            return (
                f"A method of several files is a folder: move this one to {self.path.with_suffix('')}/__init__.py, "
                "put the others beside it, and import them with `from . import NAME`."
            )
        return ""


def _defined_in(module: types.ModuleType) -> list[type[Method]]:
    """Returns the methods that a module defines, except those that are the base class of another."""
    classes = dict.fromkeys(
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, Method)
        and f"{value.__module__}.".startswith(f"{module.__name__}.")
    )
    return [one for one in classes if not any(other is not one and issubclass(other, one) for other in classes)]
