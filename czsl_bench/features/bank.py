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

from czsl_bench.errors import UserError, count, some
from czsl_bench.features.bank_reader import BankReader, view_checksum
from czsl_bench.files import Lock, write_atomically
from czsl_bench.system import bytes_on_disk, try_lock

log = logging.getLogger(__name__)
FORMAT = 1
_VIEWS_IN_A_CHUNK = 16
_BYTES_WORTH_A_MESSAGE = 1_000_000_000
ABOUT = "bank.json"
# The suffixes of one kind's files.
_FEATURES = "f16"
_CHUNK_SUMS = "sums"
_VIEW_SUMS = "crc"
_STAMP = "stamp"


class _Use:
    """A shared lock that lasts as long as this object. A copy sent to another process starts without it."""

    def __init__(self) -> None:
        self.held = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Use, ()

    def hold(self, folder: Path) -> None:
        if self.held:
            return
        with suppress(OSError):  # where it cannot be locked, as on a read-only disk, a bank can still be read
            descriptor = _open_use(folder)
            weakref.finalize(self, os.close, descriptor)
            self.held = True
            if not try_lock(descriptor, shared=True):
                log.info(f"Waiting for another command, which is removing the feature bank {folder}.")
                while not try_lock(descriptor, shared=True):
                    time.sleep(0.1)


def _open_use(folder: Path) -> int:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return os.open(folder.with_suffix(".use"), os.O_RDWR | os.O_CREAT, 0o666)


@dataclass(frozen=True)
class Bank:
    """Each kind of features ("pooled", "maps" and so on) is one file of shape [images, views, ...].

    A kind is built in chunks of images, and a chunk counts as built only if it matches its checksum. That covers
    interruption and damage alike. A finished kind gets a stamp with its files' sizes and times. While the stamp
    matches, no command reads the kind ahead of training. Instead, each view is checked when it is first used.
    """

    folder: Path
    images: int
    views: int  # at least 1: an unaugmented bank holds the centre view
    shapes: Mapping[str, tuple[int, ...]]
    _use: _Use = field(default_factory=_Use, compare=False, repr=False)

    def hold(self) -> None:
        """Keeps `remove_banks` away for as long as this object lives."""
        self._use.hold(self.folder)

    @property
    def chunk_size(self) -> int:
        return max(_VIEWS_IN_A_CHUNK // self.views, 1)

    @property
    def chunks(self) -> range:
        return range(math.ceil(self.images / self.chunk_size))

    def rows(self, chunk: int) -> slice:
        return slice(chunk * self.chunk_size, min((chunk + 1) * self.chunk_size, self.images))

    def size(self, kind: str) -> int:
        return self.images * self._image_bytes(kind)

    def bytes_to_write(self, kind: str) -> int:
        path = self._path(kind)
        return max(self.size(kind) - (bytes_on_disk(path) if path.exists() else 0), 0)

    def open(self, kind: str) -> BankReader:
        self.hold()
        shape = self.images * self.views, *self.shapes[kind]
        checksums = np.fromfile(self._path(kind, _VIEW_SUMS), "<u4")
        return BankReader(self._path(kind), shape, checksums, functools.partial(self._refuse_damage, kind))

    def describe(self, about: Mapping[str, object]) -> None:
        write_atomically(self.folder / ABOUT, json.dumps({**about, "images": self.images}))

    def write(self, kind: str, chunk: int, features: np.ndarray) -> None:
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
        """The caller holds the `build_lock`, and has built every chunk that `missing` named."""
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
        if self.size(kind) >= _BYTES_WORTH_A_MESSAGE:
            log.info(f"Checking {self._path(kind)}, which is unfinished or has changed. This happens once.")
        missing, damaged, image_bytes = set(), 0, self._image_bytes(kind)
        sums = self._path(kind, _CHUNK_SUMS).read_bytes()
        with self._path(kind).open("rb") as features:
            for chunk in chunks:
                rows, stored = self.rows(chunk), sums[8 * chunk : 8 * chunk + 8]
                features.seek(rows.start * image_bytes)
                data = features.read((rows.stop - rows.start) * image_bytes)
                if stored == _checksum(data, chunk):
                    self._write_view_sums(kind, chunk, data)
                else:
                    missing.add(chunk)
                    damaged += any(stored)
        if damaged:
            log.warning(f"The bank {self.folder} is damaged in {count(damaged, 'chunk')}, which will be built again.")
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
    # Not through a mapping: there a full disk ends the process with SIGBUS instead of raising.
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
    """Lets one command at a time work on a bank. Of several ranks, one takes it for all."""
    return _lock_of(folder, name) if take else nullcontext()


@dataclass(frozen=True)
class StoredBank:
    folder: Path
    about: Mapping[str, object]
    size: int


def stored_banks(cache: Path) -> Iterator[StoredBank]:
    for folder in sorted(path for path in cache.glob("banks/*") if path.is_dir()):
        try:
            about = json.loads((folder / ABOUT).read_bytes())
        except (OSError, ValueError):
            about = {}
        size = sum(bytes_on_disk(path) for path in folder.iterdir())
        yield StoredBank(folder, about, size)


def remove_banks(folders: Iterable[Path]) -> None:
    """Removes those that no command is building or using, and then names any others."""
    kept = []
    for folder in folders:
        try:
            with _lock_of(folder, folder.name).acquire(timeout=0), open(_open_use(folder), "rb") as use:
                if try_lock(use.fileno(), shared=False):
                    shutil.rmtree(folder)
                else:
                    kept.append(folder.name)
        except Timeout:
            kept.append(folder.name)
    if kept:
        raise UserError(
            f"Kept {count(len(kept), 'bank')} that another command is building or using: {some(kept)}. "
            "Try again when that command has ended."
        )
