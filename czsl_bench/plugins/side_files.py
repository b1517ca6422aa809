"""The files and folders that a method declares with a Path in its Config. Their content is hashed into the id."""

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
    """A file or a folder that a method's Config names."""

    given: str  # the path in the settings
    name: str  # the name in the record, which is never an absolute path
    digest: str | None  # None for a SpeedOnly setting, such as a folder for logs

    @property
    def path(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(self.given)))

    def holds(self, read: str, root: Path) -> bool:
        """Returns whether a name in a record's `reads` is this file, or is inside this folder."""
        return not read.startswith("$") and located(read, root).is_relative_to(self.path)


def side_files(config: BaseModel) -> list[SideFile]:
    """Returns the files and folders that the Path values in a Config name."""
    found: dict[str, SideFile] = {}
    for key, value in config.model_dump(warnings=False).items():
        setting = type(config).model_fields.get(key)
        is_hashed = not (setting and any(isinstance(marker, SpeedOnly) for marker in setting.metadata))
        for path in _paths(value):
            name = _recorded_name(path)
            if any(other.name == name and other.given != str(path) for other in found.values()):
                name = f"{len(found)}/{name}"
            found.setdefault(str(path), SideFile(str(path), name, path_digest(Path(path)) if is_hashed else None))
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
    """Returns the digest of a file or a folder. A missing one gets its name, as the method may look elsewhere."""
    path = path.expanduser()
    if not path.is_dir():
        return file_digest(path, exact) or f"{ABSENT}: {_recorded_name(path)}"
    files = [file for file in path.rglob("*") if "__pycache__" not in file.parts and file.is_file()]
    if not exact:
        files = [file for file in files if file.name not in _FILE_MANAGERS_FILES]
    return digest({file.relative_to(path).as_posix(): file_digest(file, exact) for file in files})


def has_digest(path: Path, recorded: str) -> bool:
    """Returns whether a file or a folder has this digest, in the form of any record format."""
    return path_digest(path) == recorded or path_digest(path, exact=True) == recorded
