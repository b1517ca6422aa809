"""Supplies the files for one `data fetch`: the user's own, earlier downloads, or new downloads."""

import errno
import functools
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.config.cards import Archive, DatasetCard
from czsl_bench.data.fetching.archives import BadFile
from czsl_bench.data.fetching.download import download
from czsl_bench.errors import UserError

log = logging.getLogger(__name__)
Show = Callable[[str, int, int], None]
Opener = Callable[[Path, Path], None]  # puts a file's content into an empty folder, or raises BadFile


class Unavailable(UserError):
    """One of the card's archives cannot be downloaded or opened."""


@dataclass(frozen=True)
class ArchiveSource:
    """The places from which one `data fetch` can get a dataset's archives."""

    name: str
    card: DatasetCard
    data: Path
    brought: Sequence[Path]  # the paths given to --from
    urls: Mapping[str, str]  # the user's addresses, by the card's key for an archive
    show: Show

    @property
    def staging(self) -> Path:
        """The temporary folder of this fetch. It is on the same disk as the dataset."""
        return self.data.resolve() / f".{self.name}.partial"

    def scratch(self) -> Path:
        """Returns a new empty folder inside `staging`."""
        self.staging.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.staging))

    def saved_as(self, key: str) -> Path:
        """Returns the path at which a downloaded archive is kept."""
        return self.data / "downloads" / self.card.archives[key].file

    def by_hand(self, key: str) -> str:
        """Returns instructions for downloading an archive by hand."""
        archive = self.card.archives[key]
        if archive.by_hand:
            return (
                f"Download everything at {archive.url} by hand, and give each archive to --from, or the folder that "
                "holds them all. A large download comes in several parts."
            )
        return (
            f"Download {archive.file} by hand (its published address is {archive.url}), save it as "
            f"{self.saved_as(key)}, and run this command again. Or give the archive or its folder to "
            f"--from, or another address to --url {key}=ADDRESS."
        )

    def opened(self, path: Path, opener: Opener) -> Path:
        """Returns a folder with the content of a file or folder that the user gave."""
        if path.is_dir():
            return path.resolve()
        for archive in self.card.archives.values():
            if path.name == archive.file:
                _check(path, archive, strictly=False)
        try:
            folder = self.scratch()
            opener(path, folder)
        except BadFile as error:
            raise UserError(f"{path} {error}. Download it again.") from None
        return folder

    def downloaded(self, key: str, opener: Opener) -> Path:
        """Returns a folder with the content of an archive, which is downloaded unless an intact copy is saved."""
        archive = self.card.archives[key]
        saved = self.saved_as(key)
        has_address = key in self.urls or not archive.by_hand
        if saved.exists():
            try:
                _check(saved, archive, strictly=key not in self.urls)
                folder = self.scratch()
                opener(saved, folder)
                return folder
            except BadFile as error:
                if not has_address:
                    raise Unavailable(f"{saved} {error}. {self.by_hand(key)}") from None
                log.warning(f"{saved} {error}, so it is downloaded again.")
        if not has_address:
            raise Unavailable(
                f"{self.name} is published as a page that only a browser can download. {self.by_hand(key)}"
            )
        *earlier, last = [self.urls[key]] if key in self.urls else [archive.url, *archive.mirrors]
        for url in earlier:
            try:
                return self._opened_download(key, url, opener)
            except Unavailable as error:
                log.warning(f"{error} Trying the next address.")
        try:
            return self._opened_download(key, last, opener)
        except Unavailable as error:
            raise Unavailable(f"{error} {self.by_hand(key)}") from None

    def _opened_download(self, key: str, url: str, opener: Opener) -> Path:
        archive = self.card.archives[key]
        saved = self.saved_as(key)
        fresh = self.scratch() / archive.file
        saved.parent.mkdir(exist_ok=True)
        self._download(url, fresh)
        try:
            _check(fresh, archive, strictly=key not in self.urls)
            folder = self.scratch()
            opener(fresh, folder)
        except BadFile as error:
            fresh.unlink()
            raise Unavailable(f"The file from {url} {error}.") from None
        finally:
            if fresh.exists():  # keep the download even if the disk was too small to unpack it
                if saved.exists():
                    saved.replace(f"{saved}.old")
                shutil.move(fresh, saved)
        return folder

    def _download(self, url: str, target: Path) -> None:
        try:
            download(url, target, functools.partial(self.show, target.name))
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"HTTP status {status}" if status else type(error).__name__
            raise Unavailable(f"Cannot download {url} ({cause}).") from None


def _check(path: Path, archive: Archive, strictly: bool) -> None:
    """Compares a file with its published checksum.

    A mismatch is only a warning unless `strictly`, because a mirror that the user chose may have repacked the same
    files.
    """
    if not archive.checksum:
        return
    algorithm = archive.checksum.partition(":")[0]
    with path.open("rb") as file:
        hasher = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False))
    if (found := f"{algorithm}:{hasher.hexdigest()}") != archive.checksum:
        difference = f"has the checksum {found}, not the published {archive.checksum}"
        if strictly:
            raise BadFile(difference)
        log.warning(f"{path.name} {difference}. It is used anyway, because you chose its source.")
