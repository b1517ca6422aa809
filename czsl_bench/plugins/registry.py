"""Finds methods, datasets, suites and their cards by name, without importing any plugin."""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path

from czsl_bench.config.cards import DatasetCard, MethodCard, read_card
from czsl_bench.errors import UserError, suggestion
from czsl_bench.plugins.snapshot import files_under

BUILT_IN = "czsl-bench"
_SUITES = Path(__file__).parents[1] / "suites"


@dataclass(frozen=True)
class Entry:
    """A method or a dataset that can be found by its name."""

    name: str
    path: Path | None  # a method's source or a dataset's card; None if the file is missing from its package
    package: str | None = None  # the distribution that offers it; None for a loose file
    target: str = ""  # its entry point's "module" or "module:Class"

    @property
    def is_folder(self) -> bool:
        """Whether this is a method that is a folder of files, outside any installed package."""
        return self.package is None and self.path is not None and self.path.name == "__init__.py"

    @property
    def origin(self) -> str:
        """A description for users of where the entry comes from."""
        if self.package is None:
            return str(self.path.parent if self.path and self.is_folder else self.path)
        return "built in" if self.package == BUILT_IN else f"{self.target} in the package {self.package}"


Catalogue = dict[str, list[Entry]]


def module_path(module: str) -> Path | None:
    """Returns the file of an installed module, or None.

    importlib.util.find_spec would import the parent packages, and might return a snapshot's copy.
    """
    top, *below = module.split(".")
    finders = [finder for finder in sys.meta_path if not hasattr(finder, "snapshot")]
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    if spec is None:
        return None
    if not below and spec.origin:
        return Path(spec.origin)
    stems = [Path(folder, *below) for folder in spec.submodule_search_locations or ()]
    return next(
        (path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None
    )


def _loose(folder: str, pattern: str) -> list[Entry]:
    paths = sorted(Path(folder).glob(pattern))
    return [Entry(path.stem, path.resolve()) for path in paths if not path.name.startswith(("_", "."))]


def _folders(installed: Iterable[Entry]) -> list[Entry]:
    """Returns the folders in methods/ that are methods. It skips installed packages, and those that do not use czsl."""
    packages = {entry.target.replace(":", ".").partition(".")[0] for entry in installed}
    return [
        Entry(path.parent.name, path.parent.resolve() / path.name)
        for path in sorted(Path("methods").glob("[!_.]*/__init__.py"))
        if path.parent.name not in packages
        and any(b"czsl_" in file.read_bytes() for file in files_under(path.parent) if file.suffix == ".py")
    ]


def _catalogue(entries: Iterable[Entry]) -> Catalogue:
    catalogue: Catalogue = defaultdict(list)
    for entry in entries:
        if all(entry.path != other.path for other in catalogue[entry.name]):
            catalogue[entry.name].append(entry)
    return dict(sorted(catalogue.items()))


def _installed(kind: str) -> tuple[Entry, ...]:
    """Returns the entry points of one kind. They are cached until an install changes a folder on sys.path."""
    stamps = tuple((folder, os.stat(folder).st_mtime_ns) for folder in sys.path if os.path.exists(folder))
    return _entry_points(f"czsl_bench.{kind}", stamps)


@functools.lru_cache(maxsize=4)
def _entry_points(group: str, _search_path: object) -> tuple[Entry, ...]:
    package = functools.cache(lambda distribution: distribution.name if distribution else "?")
    return tuple(
        Entry(point.name, module_path(point.module), package(point.dist), point.value)
        for point in entry_points(group=group)
    )


def methods() -> Catalogue:
    """Returns the installed methods and those in methods/, by name."""
    installed = _installed("methods")
    return _catalogue([*installed, *_loose("methods", "*.py"), *_folders(installed)])


def built_in_folders() -> set[Path]:
    """Returns the folders that hold the built-in methods."""
    return {entry.path.parent for entry in _installed("methods") if entry.package == BUILT_IN and entry.path}


@functools.cache
def built_in_modules() -> dict[str, str]:
    """Returns the names of the built-in methods, by module."""
    return {entry.target: entry.name for entry in _installed("methods") if entry.package == BUILT_IN}


def suites() -> dict[str, Path]:
    """Returns the suites' files by name. One in suites/ of the working folder overrides a built-in one."""
    return {path.stem: path for folder in (_SUITES, Path("suites")) for path in sorted(folder.glob("*.toml"))}


def datasets() -> Catalogue:
    """Returns the installed datasets and those in datasets/, by name."""
    installed = [
        replace(entry, path=entry.path and entry.path.with_name(f"{entry.name}.toml"))
        for entry in _installed("datasets")
    ]
    return _catalogue([*installed, *_loose("datasets", "*.toml")])


def only(entries: list[Entry], kind: str) -> Entry:
    """Returns the single entry for a name. Raises UserError if the name is ambiguous or its file is missing."""
    if kind == "method":  # the user's own wins over a built-in one
        entries = [entry for entry in entries if entry.package != BUILT_IN] or entries
    if len(entries) > 1:
        origins = " and ".join(str(entry.path or entry.origin) for entry in entries)
        raise UserError(f"Two {kind}s are named '{entries[0].name}': {origins}. Rename or remove one.")
    if entries[0].path is None:
        raise UserError(
            f"The {kind} '{entries[0].name}' points to {entries[0].origin}, which is not there. Reinstall it."
        )
    return entries[0]


def method_entries(wanted: str) -> list[Entry]:
    """Returns all methods with the name of `wanted`, which is a name, or the path of a file or a folder."""
    catalogue = methods()
    path = Path(wanted).expanduser().resolve()
    if wanted in catalogue:
        return catalogue[wanted]
    is_path = "/" in wanted or os.sep in wanted
    if (path / "__init__.py").is_file() or (path.is_dir() and is_path):
        path /= "__init__.py"
    elif not wanted.endswith(".py"):
        where = f"There is no folder {wanted}." if is_path else f"There is no method '{wanted}'."
        raise UserError(f"{where} {suggestion(path.name, catalogue)}")
    if not path.is_file():
        shown = wanted if wanted.endswith(".py") else Path(wanted, path.name)
        raise UserError(f"There is no file {shown}. `czsl-bench new NAME` writes a method to start from.")
    for entries in catalogue.values():
        if any(entry.path and entry.path.resolve() == path for entry in entries):
            return entries
    name = path.parent.name if path.name == "__init__.py" else path.stem
    return [*catalogue.get(name, []), Entry(name, path)]


def method_card(entry: Entry) -> MethodCard:
    """Returns a method's card, or an empty card if it has none."""
    return read_card(MethodCard, path) if (path := method_card_file(entry)) else MethodCard()


def method_card_file(entry: Entry) -> Path | None:
    """Returns the path of NAME.toml, which is beside a method's file, or in or beside its folder."""
    places = [entry.path.with_suffix(".toml")] if entry.path else []
    if entry.path and entry.is_folder:
        places = [folder / f"{entry.path.parent.name}.toml" for folder in entry.path.parents[:2]]
    found = [path for path in places if path.exists()]
    if len(found) > 1:
        raise UserError(f"The method '{entry.name}' has two cards: {found[0]} and {found[1]}. Remove one.")
    return found[0] if found else None


def dataset_card(entry: Entry) -> DatasetCard:
    assert entry.path is not None
    return read_card(DatasetCard, entry.path)
