"""Opens a pack: the records, models and source of some experiments in a zip file."""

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
from pydantic import Field, ValidationError

from czsl_bench.data.fetching.archives import BadFile, unpack
from czsl_bench.errors import UserError, format_size
from czsl_bench.files import require_disk
from czsl_bench.records.consistency import EditedRecord, require_consistent
from czsl_bench.records.formats import Record
from czsl_bench.records.scanning import scan
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.stored_metrics import Stored

MANIFEST = "pack.json"
FILES = "files"  # in an experiment's folder, with a folder for each declared file's digest
PACK_FORMAT = 1
MAX_BYTES = 50_000_000_000
MAX_FILES = 100_000
_LARGEST_MANIFEST = 500 * MAX_FILES  # bytes
log = logging.getLogger(__name__)


class Choice(NamedTuple):
    """A packed experiment's rank on val among its method's experiments, in the runs folder that it came from."""

    val_rank: int
    alternatives: int


class Manifest(Stored):
    """The content of pack.json. A pack from before 0.3.0 has none of these fields."""

    choices: dict[str, Choice] = Field(default_factory=dict)  # by id
    seeds: dict[str, list[int]] = Field(default_factory=dict)  # by id: all that had finished, whether packed or not
    parents: list[str] = Field(default_factory=list)  # the ids that are here only as another experiment's parent
    weights: bool = True
    files: dict[str, str] = Field(default_factory=dict)  # the SHA-256 of every other file

    @classmethod
    def of(cls, folder: Path) -> "Manifest":
        """Reads the manifest. `folder` is an unpacked pack, or the folder of an experiment in one."""
        path = folder / MANIFEST if (folder / MANIFEST).exists() else folder.parents[1] / MANIFEST
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise UserError(f"The pack in {folder} has a damaged {MANIFEST}. Get it again.") from None


def choices(folder: Path) -> dict[str, Choice]:
    """Returns the rank on val of each experiment in an opened pack, by its id."""
    return Manifest.of(folder).choices


def require_size(path: Path, files: int, total: int) -> None:
    """Raises UserError if a pack has too many files, or if their `total` size in bytes is too large."""
    if files > MAX_FILES or total > MAX_BYTES:
        raise UserError(f"{path} is refused: a pack holds at most {format_size(MAX_BYTES)} in {MAX_FILES:,} files.")


def opened(path: Path) -> Path:
    """Unpacks a pack into the user's cache, and returns its folder.

    If the pack holds just one experiment and its parents, the result is that experiment's folder. Raises UserError if
    the pack's metrics do not follow from its scores.
    """
    folder = unpacked(path)
    experiments = scan(folder).experiments
    parents = Manifest.of(folder).parents
    for result in experiments:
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
    own = {seed.parent for result in experiments if result.identity not in parents for seed in result.folders.values()}
    if parents and len(own) == 1 and (only := own.pop()).parents[1] == folder:
        return only
    return folder


def unpacked(path: Path) -> Path:
    """Unpacks a pack into a cache folder that is named by its digest, unless that folder exists, and returns it."""
    if not os.path.isfile(path):
        raise UserError(f"There is no pack {path}. Check the path.")
    try:
        with zipfile.ZipFile(path) as zipped:
            total = sum(entry.file_size for entry in zipped.infolist())
            require_size(path, len(zipped.infolist()), total)
            with zipped.open(MANIFEST) as file:
                number = int(json.loads(file.read(_LARGEST_MANIFEST))["pack"])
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
            with suppress(OSError):  # another command has just unpacked the same pack
                scratch.rename(folder)
        except BadFile as error:
            raise UserError(f"{path} is damaged: it {error}. Get it again.") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder
