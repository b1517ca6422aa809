"""Converts a published open-vocabulary split to the standard layout. It uses the images of its base dataset."""

import io
import logging
import pickle
import shutil
from pathlib import Path
from typing import Any, NoReturn

from czsl_bench.config.settings import Paths
from czsl_bench.data import locations, verify
from czsl_bench.data.fetching.archive_source import ArchiveSource
from czsl_bench.data.fetching.archives import unpack
from czsl_bench.data.standard import IMAGES_FROM, METADATA, PAIR_LISTS, folders_under
from czsl_bench.errors import UserError, format_size
from czsl_bench.files import write_atomically

log = logging.getLogger(__name__)
_GROUPS = ("sa_so", "sa_so_unseen_comp", "ua_so", "sa_uo", "ua_uo")
_KEYS = {"train": ["sa_so_tr"], "val": [f"{key}_va" for key in _GROUPS], "test": [f"{key}_te" for key in _GROUPS]}
_MOST_BYTES = 50_000_000


def fetch_open_vocabulary(source: ArchiveSource) -> Path:
    """Fetches the labels of an open-vocabulary split, and returns the new dataset's folder."""
    target = source.data / source.name
    [(key, archive)] = source.card.archives.items()
    if target.exists():
        log.info(f"{source.name} is already in {target}. To fetch it again, remove that folder.")
        return target
    base = locations.locate(source.card.split_of, Paths(data=source.data)).path
    brought = [
        path if path.suffix in (".t7", ".pkl", ".txt") else source.opened(path, unpack) for path in source.brought
    ]
    files = [file for tree in brought or [source.downloaded(key, unpack)] for file in _files(tree, archive.inside)]
    root = source.scratch()
    shutil.copyfile(_only(files, "metadata*.t7"), root / METADATA)
    if any(file.match("*splits.pkl") for file in files) or not any(file.match("*_pairs.txt") for file in files):
        for split_name, pairs in read_lists(_only(files, "*splits.pkl")).items():
            write_atomically(root / PAIR_LISTS[split_name], "".join(f"{attr}+{obj}\n" for attr, obj in pairs))
    else:
        for name in PAIR_LISTS.values():
            write_atomically(root / name, _only(files, Path(name).name).read_bytes())
    write_atomically(root / IMAGES_FROM, f"{base.resolve().as_posix()}\n")
    location, dataset = locations.load_dataset(locations.Location(source.name, root, source.card))
    for warning in verify.checks(dataset, location.card):
        log.warning(warning)
    if base.absolute().is_relative_to(source.data.absolute()):  # a relative path lets paths.data move
        inside_data = base.absolute().relative_to(source.data.absolute())
        write_atomically(root / IMAGES_FROM, f"../{inside_data.as_posix()}\n")
    root.chmod(source.data.stat().st_mode & 0o777)
    return root.replace(target)


def _files(tree: Path, inside: str) -> list[Path]:
    """Returns the files in a tree. If the tree is the whole repository, it returns only this dataset's files."""
    folders = [] if tree.is_file() else list(folders_under(tree))
    folders = [folder for folder in folders if folder.name == Path(inside).name] or folders
    return [file for folder in folders for file in sorted(folder.iterdir()) if file.is_file()] if folders else [tree]


def _only(files: list[Path], pattern: str) -> Path:
    found = [file for file in dict.fromkeys(files) if file.match(pattern)]
    if len(found) != 1:
        raise UserError(
            f"The split needs one file named {pattern}, but there are {len(found)}. Give the split's own files to "
            "--from."
        )
    return found[0]


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it needs {module}.{name}, and unpickling that could run code")


def read_lists(path: Path) -> dict[str, list[tuple[str, str]]]:
    """Returns the pairs of train, val and test from the authors' pickle, which lists them in groups."""
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is refused: it is larger than {format_size(_MOST_BYTES)}, which is the limit.")
    try:
        lists: Any = _PlainData(io.BytesIO(path.read_bytes())).load()
        found = {
            split_name: sorted({(attr, obj) for key in keys for attr, obj in lists[key]})
            for split_name, keys in _KEYS.items()
        }
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is refused: {error}. Get the file again.") from None
    except (EOFError, LookupError, TypeError, ValueError, MemoryError) as error:
        raise UserError(f"{path} is damaged, or does not hold the split's lists ({error!r}). Get it again.") from None
    if not all(isinstance(name, str) for pairs in found.values() for pair in pairs for name in pair):
        raise UserError(f"{path} has a pair that is not two names. Get the file again.")
    return found
