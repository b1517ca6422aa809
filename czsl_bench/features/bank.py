"""The feature bank: a frozen backbone's output for every view of a list of images, stored once as float16."""

import functools
import json
import logging
import math
import os
import shutil
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import numpy as np
from filelock import Timeout

from czsl_bench.errors import UserError, list_names, pluralize
from czsl_bench.features.bank_reader import BankReader, view_checksum
from czsl_bench.files import Lock, write_atomically
from czsl_bench.system import bytes_on_disk, try_lock

log = logging.getLogger(__name__)
FORMAT = 1
_VIEWS_IN_A_CHUNK = 16
_MIN_BYTES_FOR_A_MESSAGE = 1_000_000_000
ABOUT = "bank.json"
# The suffixes of one kind's files.
_FEATURES = "f16"
_CHUNK_SUMS = "sums"
_VIEW_SUMS = "crc"
_STAMP = "stamp"


class _InUseLock:
    """A shared lock that lasts as long as this object. A copy sent to another process starts without it."""

    def __init__(self) -> None:
        self.held = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _InUseLock, ()

    def hold(self, folder: Path) -> None:
        if self.held:
            return
        with suppress(OSError):  # a bank that cannot be locked, as on a read-only disk, can still be read
            descriptor = _open_use_file(folder)
            weakref.finalize(self, os.close, descriptor)
            self.held = True
            if not try_lock(descriptor, shared=True):
                log.info(f"Waiting for another command, which is removing the feature bank {folder}.")
                while not try_lock(descriptor, shared=True):
                    time.sleep(0.1)


def _open_use_file(folder: Path) -> int:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return os.open(folder.with_suffix(".use"), os.O_RDWR | os.O_CREAT, 0o666)


@dataclass(frozen=True)
class Bank:
    """The stored features of one list of images.

    Each kind of features ("pooled", "maps" and so on) is one file of shape [images, views, ...]. A kind is built in
    chunks of images, and a chunk counts as built only if it matches its checksum. This detects both interruption and
    damage. A finished kind gets a stamp with its files' sizes and times. While the stamp matches, no command reads the
    kind ahead of training. Instead, each view is checked when it is first used.
    """

    folder: Path
    images: int
    views: int  # at least 1: an unaugmented bank holds the centre view
    shapes: Mapping[str, tuple[int, ...]]
    _in_use: _InUseLock = field(default_factory=_InUseLock, compare=False, repr=False)

    def hold(self) -> None:
        """Prevents `remove_banks` from removing the bank for as long as this object exists."""
        self._in_use.hold(self.folder)

    @property
    def chunk_size(self) -> int:
        """The number of images in a chunk."""
        return max(_VIEWS_IN_A_CHUNK // self.views, 1)

    @property
    def chunks(self) -> range:
        return range(math.ceil(self.images / self.chunk_size))

    def rows(self, chunk: int) -> slice:
        """Returns the indices of a chunk's images."""
        return slice(chunk * self.chunk_size, min((chunk + 1) * self.chunk_size, self.images))

    def size(self, kind: str) -> int:
        """Returns the size in bytes of one kind's complete file."""
        return self.images * self._image_bytes(kind)

    def bytes_to_write(self, kind: str) -> int:
        """Returns how much more disk space one kind needs."""
        path = self._path(kind)
        return max(self.size(kind) - (bytes_on_disk(path) if path.exists() else 0), 0)

    def open(self, kind: str) -> BankReader:
        """Returns a reader for a finished kind."""
        self.hold()
        shape = self.images * self.views, *self.shapes[kind]
        checksums = np.fromfile(self._path(kind, _VIEW_SUMS), "<u4")
        return BankReader(self._path(kind), shape, checksums, functools.partial(self._refuse_damage, kind))

    def describe(self, about: Mapping[str, object]) -> None:
        """Writes bank.json, which says what the bank holds."""
        write_atomically(self.folder / ABOUT, json.dumps({**about, "images": self.images}))

    def write(self, kind: str, chunk: int, features: np.ndarray) -> None:
        """Writes one chunk's features and their checksums."""
        data = features.astype("<f2", copy=False).tobytes()
        _write_at(self._path(kind), self.rows(chunk).start * self._image_bytes(kind), data)
        self._write_view_sums(kind, chunk, data)
        _write_at(self._path(kind, _CHUNK_SUMS), chunk * 8, _checksum(data, chunk))

    def is_finished(self, kind: str) -> bool:
        """Says whether the kind was finished and its files have not changed since. This reads no features."""
        try:
            return self._path(kind, _STAMP).read_bytes() == self._stamp(kind)
        except OSError:
            return False

    def mark_finished(self, kind: str) -> None:
        """Writes the kind's stamp. The caller must hold the `build_lock`, and must have built all missing chunks."""
        if not self.is_finished(kind):
            write_atomically(self._path(kind, _STAMP), self._stamp(kind))

    def missing(self, kind: str, chunks: range) -> set[int]:
        """Returns those of these chunks that are absent or damaged. The caller holds the `build_lock`.

        Unless the kind is finished, this reads the chunks, and renews the view checksums of those that are right.
        """
        if self.is_finished(kind):
            return set()
        if not (self._path(kind).exists() and self._path(kind, _CHUNK_SUMS).exists()):
            return set(chunks)
        if self.size(kind) >= _MIN_BYTES_FOR_A_MESSAGE:
            log.info(f"Checking {self._path(kind)}, which is unfinished or has changed. This happens once.")
        missing = set()
        damaged = 0
        image_bytes = self._image_bytes(kind)
        sums = self._path(kind, _CHUNK_SUMS).read_bytes()
        with self._path(kind).open("rb") as features:
            for chunk in chunks:
                rows = self.rows(chunk)
                stored = sums[8 * chunk : 8 * chunk + 8]
                features.seek(rows.start * image_bytes)
                data = features.read((rows.stop - rows.start) * image_bytes)
                if stored == _checksum(data, chunk):
                    self._write_view_sums(kind, chunk, data)
                else:
                    missing.add(chunk)
                    if any(stored):  # a chunk that was never written has a checksum of zeros
                        damaged += 1
        if damaged:
            log.warning(
                f"The bank {self.folder} is damaged in {pluralize(damaged, 'chunk')}, which will be built again."
            )
        return missing

    def _write_view_sums(self, kind: str, chunk: int, data: bytes) -> None:
        first_row = self.rows(chunk).start * self.views
        views = np.frombuffer(data, "<f2").reshape(-1, math.prod(self.shapes[kind]))
        sums = [view_checksum(view, row) for row, view in enumerate(views, first_row)]
        _write_at(self._path(kind, _VIEW_SUMS), 4 * first_row, np.array(sums, "<u4").tobytes())

    def _stamp(self, kind: str) -> bytes:
        files = [self._path(kind, suffix).stat() for suffix in (_FEATURES, _VIEW_SUMS)]
        return json.dumps([[file.st_size, file.st_mtime_ns] for file in files]).encode()

    def _refuse_damage(self, kind: str) -> NoReturn:
        self._path(kind, _STAMP).unlink(missing_ok=True)
        raise UserError(
            f"The feature bank's file {self._path(kind)} is damaged. The damaged views were not used. Run the same "
            "command again: it repairs the bank, and continues each seed from its last checkpoint."
        )

    def _path(self, kind: str, suffix: str = _FEATURES) -> Path:
        return self.folder / f"{kind}.{suffix}"

    def _image_bytes(self, kind: str) -> int:
        return self.views * math.prod(self.shapes[kind]) * 2


def _checksum(data: bytes, chunk: int) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little") + (chunk + 1).to_bytes(4, "little")


def _write_at(path: Path, offset: int, data: bytes) -> None:
    # We do not write through mmap, because a full disk would then end the process with SIGBUS instead of raising.
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(data)
    except OSError as error:
        error.filename = str(path)
        raise


def _lock_of(folder: Path, name: str) -> Lock:
    return Lock(folder.with_suffix(".lock"), f"at work on the bank for {name}")


def build_lock(folder: Path, name: str, take: bool = True) -> AbstractContextManager[None]:
    """Returns the lock that lets one command at a time build a bank. Among several ranks, only one should `take` it."""
    return _lock_of(folder, name) if take else nullcontext()


@dataclass(frozen=True)
class StoredBank:
    """A bank in the cache, with its description and its size in bytes."""

    folder: Path
    about: Mapping[str, object]
    size: int


def stored_banks(cache: Path) -> Iterator[StoredBank]:
    """Yields every bank in the cache folder."""
    for folder in sorted(path for path in cache.glob("banks/*") if path.is_dir()):
        try:
            about = json.loads((folder / ABOUT).read_bytes())
        except (OSError, ValueError):
            about = {}
        size = sum(bytes_on_disk(path) for path in folder.iterdir())
        yield StoredBank(folder, about, size)


def remove_banks(folders: Iterable[Path]) -> None:
    """Removes the banks that no command is building or using. Then raises UserError if it had to keep any."""
    kept = []
    for folder in folders:
        try:
            with _lock_of(folder, folder.name).acquire(timeout=0), open(_open_use_file(folder), "rb") as use:
                if try_lock(use.fileno(), shared=False):
                    shutil.rmtree(folder)
                else:
                    kept.append(folder.name)
        except Timeout:
            kept.append(folder.name)
    if kept:
        raise UserError(
            f"Kept {pluralize(len(kept), 'bank')} that another command is building or using: {list_names(kept)}. "
            "Try again when that command has ended."
        )
