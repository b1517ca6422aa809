"""Opens a pack: one row's records, models and source in a zip file."""

import hashlib
import json
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from czsl_bench.data.fetching.archives import BadFile, unpack
from czsl_bench.errors import UserError, size

MANIFEST, FILES = (
    "pack.json",
    "files",
)  # the second is in the row's folder, with a folder for each declared file's digest
PACK_FORMAT = 1
MAX_BYTES, MAX_FILES = 50_000_000_000, 100_000


def require_size(path: Path, files: int, total: int) -> None:
    if files > MAX_FILES or total > MAX_BYTES:
        raise UserError(f"{path} is refused: a pack holds at most {size(MAX_BYTES)} in {MAX_FILES:,} files.")


def opened(path: Path) -> Path:
    """Its folder, in this user's cache. It is unpacked once for its content."""
    try:
        with zipfile.ZipFile(path) as zipped:
            require_size(path, len(zipped.infolist()), sum(entry.file_size for entry in zipped.infolist()))
            with zipped.open(MANIFEST) as file:
                number = int(json.loads(file.read(1 << 20))["pack"])
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, EOFError, RuntimeError):
        raise UserError(f"{path} is damaged, or was not made by `czsl-bench pack`. Get it again.") from None
    if number > PACK_FORMAT:
        raise UserError(f"{path} is from a newer czsl-bench. Upgrade to read it.")
    with path.open("rb") as file:
        folder = user_cache_path("czsl-bench") / "packs" / hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".unpacking-"))
        try:
            unpack(path, scratch)
            with suppress(OSError):  # another command was quicker
                scratch.rename(folder)
        except BadFile as error:
            raise UserError(f"{path} is damaged: it {error}. Get it again.") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder
