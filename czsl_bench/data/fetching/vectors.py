"""Fetches the GloVe, fastText or word2vec vectors."""

import functools
import gzip
import logging
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

from czsl_bench.config.cards import Archive
from czsl_bench.data.fetching import archives
from czsl_bench.data.fetching.archive_source import ArchiveSource
from czsl_bench.data.standard import folders_under
from czsl_bench.data.word_vectors import PUBLISHED, read_vectors
from czsl_bench.errors import UserError
from czsl_bench.files import replacing, require_disk

ARCHIVES = {
    "glove": Archive(url="https://huggingface.co/stanfordnlp/glove/resolve/main/glove.6B.zip", file="glove.6B.zip"),
    "fasttext": Archive(
        url="https://dl.fbaipublicfiles.com/fasttext/vectors-crawl/cc.en.300.vec.gz", file="cc.en.300.vec.gz"
    ),
    # Gensim's copy of the Google News vectors, with the checksum from that repository's list.json.
    "word2vec": Archive(
        url="https://github.com/piskvorky/gensim-data/releases/download/word2vec-google-news-300/"
        "word2vec-google-news-300.gz",
        file="word2vec-google-news-300.gz",
        checksum="md5:a5e5354d40acb95f9ec66d5977d140ef",
    ),
}
_LARGEST_GROWTH = 3.5  # the largest factor by which these files grow when they are decompressed
log = logging.getLogger(__name__)


def fetch_vectors(archive_source: ArchiveSource) -> Path:
    """Fetches a vectors file, and returns its folder."""
    target = archive_source.data / PUBLISHED[archive_source.name]
    if target.is_file() and target.stat().st_size:
        log.info(f"{archive_source.name} is already in {target.parent}. To fetch it again, remove that folder.")
        return target.parent
    opener = functools.partial(_extract, target.name, ARCHIVES[archive_source.name].file)
    names = (target.name, f"{target.name}.gz", ARCHIVES[archive_source.name].file)
    found = (file for place in archive_source.brought or [target.parent] for file in _files(place, names))
    if source := next(found, None):
        folder = archive_source.opened(source, opener)
    elif archive_source.brought:
        raise UserError(f"{archive_source.brought[0]} holds no {' or '.join(names)}. {archive_source.by_hand('all')}")
    else:
        folder = archive_source.downloaded("all", opener)
    with replacing(target) as scratch:
        shutil.move(folder / target.name, scratch)
    return target.parent


def _files(place: Path, names: tuple[str, ...]) -> list[Path]:
    if place.is_file():
        return [place]
    files = [folder / name for folder in folders_under(place) for name in names]
    return [file for file in files if file.is_file() and file.stat().st_size]


def _extract(name: str, published_name: str, source: Path, folder: Path) -> None:
    """Writes folder/name from an archive that holds it, or from a plain or gzipped vectors file."""
    target = folder / name
    if zipfile.is_zipfile(source) or _is_tar(source) or source.suffix == ".zip":
        archives.unpack(source, folder / "unpacked", lambda file: file == name)
        if not (inside := next(folder.rglob(name), None)):
            raise archives.BadFile(f"holds no {name}")
        inside.rename(target)
    elif source.name == published_name or source.name.removesuffix(".gz").endswith(target.suffix):
        _decompress(source, target)
    else:
        raise UserError(f"{source} is not {name}. Give that file, {published_name}, or the folder that holds one.")
    try:
        is_valid = bool(read_vectors(target, ["the", "red"]))
    except UserError:
        is_valid = False
    if not is_valid:
        raise archives.BadFile(f"holds no word vectors in the format of {name}")


def _is_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except (EOFError, zlib.error):
        return False


def _decompress(source: Path, target: Path) -> None:
    with source.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    needed = source.stat().st_size * (_LARGEST_GROWTH if packed else 1)
    require_disk(target.parent, int(needed), f"Unpacking {source.name}", archives.DISK_FIX)
    log.info(f"{'Unpacking' if packed else 'Copying'} {source.name}.")
    try:
        with gzip.open(source) if packed else source.open("rb") as content, target.open("wb") as copy:
            while block := content.read(1 << 20):
                archives.check_size(source, 1, copy.tell())
                copy.write(block)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise archives.BadFile(f"is not a whole gzip file ({error})") from None
