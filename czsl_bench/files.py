"""Helpers to read text files, write files atomically, take locks, and hash content."""

import hashlib
import json
import logging
import os
import shutil
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from czsl_bench.errors import UserError, format_size
from czsl_bench.system import replace_file, supports_locks

log = logging.getLogger(__name__)
_SECONDS_OF_SILENT_WAITING = 0.5


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a byte order mark. Raises UserError if that fails."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a TOML file. Raises UserError if it cannot be read or parsed."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and a path with backslashes needs single quotes."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. That file replaces `path` only when it is complete and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        yield scratch
        with scratch.open("r+b") as written:  # Windows syncs only a file that is open for writing
            os.fsync(written.fileno())
        replace_file(scratch, path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file so that a reader never sees it half written."""
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def require_disk(folder: Path, needed: int, what: str, fix: str) -> None:
    """Raises UserError if the disk of `folder` has fewer than `needed` free bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{what} needs {format_size(needed)}, but the disk of {folder} has {format_size(free)} free. {fix}"
        )


def nearest_folder(path: Path) -> Path:
    """Returns `path` if it is a folder, or else the nearest folder above it that exists."""
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def require_locks(
    folder: Path, setting: str = "the folder that contains it (paths.runs, paths.cache or paths.data)"
) -> None:
    """Refuses a file system without locks.

    There, filelock would fall back to a marker file. A job that is killed leaves that file behind, and a job on
    another host then waits for ever.
    """
    if not supports_locks(nearest_folder(folder)):
        raise UserError(
            f"The file system of {folder} does not support file locks, which keep two jobs from writing the same "
            f"files. {how_to_get_locks(setting)}"
        )


def how_to_get_locks(setting: str) -> str:
    """Returns advice for a file system without locks."""
    return (
        f"Move {setting} to another file system, or ask your administrator to enable locks (on Lustre, the mount "
        "option `flock`; on NFS, the lock daemon)."
    )


class Lock:
    """A lock between commands. The operating system releases it if its holder dies.

    A command that has to wait prints "Waiting for another command, which is {activity}."
    """

    def __init__(self, path: Path, activity: str) -> None:
        self.path = path
        self.activity = activity
        self._lock = FileLock(path)

    def acquire(self, timeout: float = -1) -> AcquireReturnProxy:
        """Takes the lock. It waits without a limit by default, or raises Timeout after `timeout` seconds."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        require_locks(self.path.parent)
        if timeout >= 0:
            return self._lock.acquire(timeout)
        try:
            return self._lock.acquire(_SECONDS_OF_SILENT_WAITING)
        except Timeout:
            log.info(f"Waiting for another command, which is {self.activity}.")
        return self._lock.acquire()

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


def digest(*parts: Any) -> str:
    """Returns a short hash of the arguments, which are bytes or values that JSON can hold."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True).encode()
        hasher.update(hashlib.sha256(data).digest())
    return hasher.hexdigest()[:16]


def content_key(content: bytes) -> int:
    """Returns an image's id: a hash of its file's content that fits in an int64."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big", signed=True)
