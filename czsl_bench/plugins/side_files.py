"""The files and folders that a method declares, by a Path in its Config. They count by their content."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

from czsl_bench.files import digest
from czsl_bench.markers import SpeedOnly
from czsl_bench.plugins.opened_files import ABSENT, located
from czsl_bench.plugins.snapshot import file_digest

_FILE_MANAGERS_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")  # macOS and Windows leave them in any folder


@dataclass(frozen=True)
class SideFile:
    given: str  # as the settings have it
    name: str  # as the record has it, which holds no absolute path
    digest: str | None  # None for a SpeedOnly one, such as a folder for logs

    @property
    def path(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(self.given)))

    def holds(self, read: str, root: Path) -> bool:
        """Whether something that the method has read, by its name in `reads`, is this file or lies in this folder."""
        return not read.startswith("$") and located(read, root).is_relative_to(self.path)


def side_files(config: BaseModel) -> list[SideFile]:
    found: dict[str, SideFile] = {}
    for key, value in config.model_dump(warnings=False).items():
        setting = type(config).model_fields.get(key)
        counts = not (setting and any(isinstance(marker, SpeedOnly) for marker in setting.metadata))
        for path in _paths(value):
            name = _recorded_name(path)
            if any(other.name == name and other.given != str(path) for other in found.values()):
                name = f"{len(found)}/{name}"
            found.setdefault(str(path), SideFile(str(path), name, path_digest(Path(path)) if counts else None))
    return list(found.values())


def _recorded_name(path: PurePath) -> str:
    return path.name if path.anchor else path.as_posix()


def _paths(value: Any) -> Iterator[PurePath]:
    if isinstance(value, PurePath):
        yield value
    elif isinstance(value, dict | list | tuple | set | frozenset):
        items = value.values() if isinstance(value, dict) else value
        for item in sorted(items, key=_sort_key) if isinstance(value, set | frozenset) else items:
            yield from _paths(item)


def _sort_key(item: Any) -> str:
    return item.as_posix() if isinstance(item, PurePath) else str(item)


def path_digest(path: Path, exact: bool = False) -> str:
    """One that is not there goes by its name, as the method may look for it elsewhere."""
    if not (path := path.expanduser()).is_dir():
        return file_digest(path, exact) or f"{ABSENT}: {_recorded_name(path)}"
    files = [file for file in path.rglob("*") if "__pycache__" not in file.parts and file.is_file()]
    if not exact:
        files = [file for file in files if file.name not in _FILE_MANAGERS_FILES]
    return digest({file.relative_to(path).as_posix(): file_digest(file, exact) for file in files})


def has_digest(path: Path, recorded: str) -> bool:
    """Whether a file or a folder is the one that a record of any format names by this digest."""
    return path_digest(path) == recorded or path_digest(path, exact=True) == recorded
