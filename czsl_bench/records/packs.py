"""Opens a pack: one experiment's records, models and source in a zip file."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from czsl_bench.data.fetching.archives import BadFile, unpack
from czsl_bench.errors import UserError, size
from czsl_bench.files import require_disk
from czsl_bench.records.consistency import EditedRecord, require_consistent
from czsl_bench.records.formats import Record
from czsl_bench.records.scanning import scan
from czsl_bench.records.seed_folder import SeedFolder

MANIFEST = "pack.json"
FILES = "files"  # in an experiment's folder, with a folder for each declared file's digest
PACK_FORMAT = 1
MAX_BYTES, MAX_FILES = 50_000_000_000, 100_000
log = logging.getLogger(__name__)


class Choice(NamedTuple):
    """Where val placed a packed experiment among its method's experiments, in the folder that it came from."""

    val_rank: int
    alternatives: int


def choices(folder: Path) -> dict[str, Choice]:
    """By id, for an opened pack. A pack from before 0.3.0 does not say."""
    try:
        stated = json.loads((folder / MANIFEST).read_bytes()).get("choices", {})
        return {identity: Choice(int(own["val_rank"]), int(own["alternatives"])) for identity, own in stated.items()}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise UserError(f"The pack in {folder} has a damaged {MANIFEST}. Get it again.") from None


def require_size(path: Path, files: int, total: int) -> None:
    if files > MAX_FILES or total > MAX_BYTES:
        raise UserError(f"{path} is refused: a pack holds at most {size(MAX_BYTES)} in {MAX_FILES:,} files.")


def opened(path: Path) -> Path:
    """The pack's folder in this user's cache. It refuses a pack whose metrics do not follow from its scores."""
    folder = _unpacked(path)
    for result in scan(folder).experiments:
        for file, run in result.files.items():
            if not isinstance(run, Record):
                continue
            seed_folder = SeedFolder(file.parent)
            if not seed_folder.summary("test").exists():
                log.warning(f"{path} lacks the test scores of seed {run.seed}, so its metrics cannot be checked.")
            try:
                require_consistent(run, seed_folder)
            except EditedRecord as error:
                raise UserError(f"{path} is refused: {error.finding} Ask its author for a new pack.") from None
    return folder


def _unpacked(path: Path) -> Path:
    """A pack is unpacked once for its content."""
    if not os.path.isfile(path):
        raise UserError(f"There is no pack {path}. Check the path.")
    try:
        with zipfile.ZipFile(path) as zipped:
            total = sum(entry.file_size for entry in zipped.infolist())
            require_size(path, len(zipped.infolist()), total)
            with zipped.open(MANIFEST) as file:
                number = int(json.loads(file.read(1 << 20))["pack"])
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, EOFError, RuntimeError):
        raise UserError(f"{path} is damaged, or was not made by `czsl-bench pack`. Get it again.") from None
    if number > PACK_FORMAT:
        raise UserError(f"{path} is from a newer czsl-bench. Upgrade to read it.")
    with path.open("rb") as file:
        folder = user_cache_path("czsl-bench") / "packs" / hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if not folder.exists():
        fix = f"Delete the older packs in {folder.parent}, or set XDG_CACHE_HOME to a larger disk."
        require_disk(folder.parent, total, f"Unpacking {path.name}", fix)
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
