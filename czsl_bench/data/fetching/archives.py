"""Unpacks zip and tar archives: plain files only, inside one folder, within stated limits."""

import logging
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from czsl_bench.data import file_names
from czsl_bench.errors import UserError, format_size
from czsl_bench.files import require_disk

MAX_BYTES = 200_000_000_000
MAX_FILES = 2_000_000
SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
DISK_FIX = "Free some space, or set paths.data to a larger disk."
log = logging.getLogger(__name__)


class BadFile(UserError):
    """A file is damaged or of the wrong kind. The message continues a sentence that starts with the file's name."""


def _inside(archive: Path, name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or PureWindowsPath(name).drive or ".." in path.parts:
        raise UserError(
            f"{archive} is refused: its entry '{name}' points outside its folder. Get it from its publisher."
        )
    return PurePosixPath(file_names.portable_path(str(path))) if file_names.NEEDS_PORTABLE_NAMES else path


def check_size(archive: Path, files: int, total: int) -> None:
    """Raises UserError if an archive unpacks to too many files or bytes."""
    if files > MAX_FILES or total > MAX_BYTES:
        raise UserError(
            f"{archive} is refused: it unpacks to more than {format_size(MAX_BYTES)} or {MAX_FILES:,} files, "
            "which is the "
            "limit. If you trust it, unpack it yourself and give the folder to --from."
        )


def _write(content: IO[bytes], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with content, target.open("wb") as file:
        shutil.copyfileobj(content, file)


def unpack(archive: Path, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
    """Unpacks the `wanted` files. It checks all entries first, and never makes a link, which could lead outside."""
    log.info(f"Unpacking {archive.name}.")
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                members = []
                total = 0
                for number, member in enumerate(tar, start=1):
                    total += member.size
                    check_size(archive, number, total)
                    if not (member.isfile() or member.isdir()):
                        raise UserError(f"{archive} is refused: '{member.name}' is a link or a device, not a file.")
                    if wanted(_inside(archive, member.name).name) and member.isfile():
                        members.append(member)
                require_disk(folder, sum(member.size for member in members), f"Unpacking {archive.name}", DISK_FIX)
                for member in members:
                    _write(tar.extractfile(member), folder / _inside(archive, member.name))  # type: ignore[arg-type]
        else:
            with zipfile.ZipFile(archive) as zipped:
                check_size(archive, len(zipped.infolist()), sum(entry.file_size for entry in zipped.infolist()))
                entries = [e for e in zipped.infolist() if wanted(_inside(archive, e.filename).name) and not e.is_dir()]
                require_disk(folder, sum(entry.file_size for entry in entries), f"Unpacking {archive.name}", DISK_FIX)
                for entry in entries:
                    _write(zipped.open(entry), folder / _inside(archive, entry.filename))
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError) as error:
        with archive.open("rb") as file:
            page = file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
        raise BadFile(
            "is a web page, not an archive" if page else f"is not a whole zip or tar archive ({error})"
        ) from None
