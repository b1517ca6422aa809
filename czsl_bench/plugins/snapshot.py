"""A method's own files, as they were when a command read them."""

import functools
import hashlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from czsl_bench.errors import UserError, format_size
from czsl_bench.files import digest, read_text
from czsl_bench.plugins.syntax import syntax_digest

MAX_BYTES = 50_000_000
MAX_FILES = 5_000
_TEMPORARY_ENDINGS = ("~", "#", ".pyc", ".orig")  # editors, Python and git leave such files behind
_SETTLED_NS = 2_000_000_000  # a file system's clock may be this coarse
_BYTES_THAT_SHOW_TEXT = 8000  # as in git, a file is text if these hold no zero byte
_BLOCK_BYTES = 1 << 20


def content_digest(name: str, content: bytes, exact: bool = False) -> str:
    """Hashes a Python file by its syntax, and a text file with LF line endings, whichever a checkout gave it.

    With `exact`, a text file is hashed byte for byte, as in records of formats 2 and 3.
    """
    return syntax_digest(content) if name.endswith(".py") else _data_digest(io.BytesIO(content), exact)


def _data_digest(file: BinaryIO, exact: bool) -> str:
    hasher = hashlib.sha256()
    is_text = not exact and b"\0" not in file.read(_BYTES_THAT_SHOW_TEXT)
    file.seek(0)
    while block := file.read(_BLOCK_BYTES):
        while block.endswith(b"\r") and (following := file.read(1)):
            block += following
        hasher.update(block.replace(b"\r\n", b"\n") if is_text else block)
    return hasher.hexdigest()[:16]


def file_digest(path: Path, exact: bool = False) -> str | None:
    """Returns a file's `content_digest`, or None if it cannot be read. The result is cached until the file changes."""
    try:
        status = path.stat()
        if not path.is_file():
            return None
        changed_ns = max(status.st_ctime_ns, status.st_mtime_ns)  # on Windows, ctime is the time of creation
        settled = time.time_ns() - changed_ns > _SETTLED_NS
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return (_digest_once if settled else _digest_once.__wrapped__)(path, exact, stamp)
    except OSError:
        return None


@functools.cache
def _digest_once(path: Path, exact: bool, stamp: tuple[int, ...]) -> str:
    if path.suffix == ".py":
        return syntax_digest(path.read_bytes())
    with path.open("rb") as file:
        return _data_digest(file, exact)


def files_under(folder: Path, skipped: Collection[Path] = ()) -> Iterator[Path]:
    """Yields a folder's files in order, except hidden and temporary ones. It does not follow links to folders."""
    for parent, children, names in os.walk(folder):
        children[:] = sorted(
            name
            for name in children
            if not name.startswith(".") and name != "__pycache__" and Path(parent, name).resolve() not in skipped
        )
        paths = (
            Path(parent, name)
            for name in sorted(names)
            if not (name.startswith(".") or name.endswith(_TEMPORARY_ENDINGS))
        )
        yield from filter(Path.is_file, paths)


def _content(path: Path) -> bytes:
    content = path.read_bytes()
    return content.replace(b"\r\n", b"\n") if path.suffix == ".py" else content


@dataclass(frozen=True)
class Snapshot:
    """The contents of a method's files.

    It is sent to every node, so editing the files cannot change a running sweep.
    """

    home: Path  # one file, or a folder
    is_folder: bool
    contents: Mapping[str, bytes]  # by path under `root`; without the data of a package that is over the limits
    digests: Mapping[str, str]  # of all files except cards, which affect the id only through their settings

    @classmethod
    def of_file(cls, path: Path) -> "Snapshot":
        """Reads a method that is one file."""
        content = read_text(path).encode()
        return cls(path, False, {path.name: content}, {path.name: syntax_digest(content)})

    @classmethod
    def of_folder(cls, folder: Path, installed: bool, skipped: Collection[Path] = ()) -> "Snapshot":
        """Reads a method that is a folder. An `installed` package is already on every node, so it may have any size."""
        paths = {}
        total = 0
        for path in files_under(folder, skipped):
            paths[path.relative_to(folder).as_posix()] = path
            total += path.stat().st_size
            if not installed and (total > MAX_BYTES or len(paths) > MAX_FILES):
                largest = max(paths, key=lambda name: paths[name].stat().st_size)
                raise UserError(
                    f"{folder} is over the limit for a method's folder, {format_size(MAX_BYTES)} in {MAX_FILES:,} "
                    "files; "
                    f"it holds {largest} ({format_size(paths[largest].stat().st_size)}). Move large files out of "
                    "it, and "
                    "name them by a Path in the method's Config."
                )
        whole = total <= MAX_BYTES and len(paths) <= MAX_FILES
        contents = {name: _content(path) for name, path in paths.items() if whole or name.endswith(".py")}
        if installed:
            cards = {name.removesuffix(".py") + ".toml" for name in paths if name.endswith(".py")}
        else:
            cards = {f"{folder.name}.toml"}
        digests = {
            name: content_digest(name, contents[name]) if name in contents else file_digest(path) or ""
            for name, path in paths.items()
            if name not in cards
        }
        return cls(folder, True, contents, digests)

    @property
    def root(self) -> Path:
        """The folder that the names in `contents` and `digests` are relative to."""
        return self.home if self.is_folder else self.home.parent

    @functools.cached_property
    def code(self) -> str:
        """A digest of the files. It ignores the comments and formatting of Python code."""
        return digest(dict(self.digests) if self.is_folder else list(self.digests.values()))

    @functools.cached_property
    def exact_code(self) -> str:
        """The `code` that records of formats 2 and 3 have. It differs only if a data file has CRLF line endings."""
        if not self.is_folder:
            return self.code
        return digest({name: self._exact_digest(name) for name in self.digests})

    def _exact_digest(self, name: str) -> str | None:
        if name in self.contents:
            return content_digest(name, self.contents[name], exact=True)
        return file_digest(self.home / name, exact=True)

    @functools.cached_property
    def key(self) -> str:
        """A digest that also covers the location and the comments, because they affect tracebacks."""
        return digest(str(self.home), self.code, *self.contents.values())

    def data_is_in(self, folder: Path) -> bool:
        """Returns whether a folder has unchanged copies of all files that are not Python code."""
        data = {name: wanted for name, wanted in self.digests.items() if not name.endswith(".py")}
        return folder.is_dir() and all(file_digest(folder / name) == wanted for name, wanted in data.items())

    def write(self, folder: Path) -> None:
        """Writes the files to `folder` atomically, unless that folder exists."""
        if folder.exists():
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".", suffix=".partial", dir=folder.parent))
        try:
            for name, content in self.contents.items():
                path = scratch / folder.name / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            (scratch / folder.name).rename(folder)
        except OSError:
            if not folder.exists():  # if it exists, another command has just written it
                raise
        finally:
            shutil.rmtree(scratch)
