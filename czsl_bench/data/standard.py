"""Reads the standard layout of the published datasets: three pair lists and a metadata file."""

import dataclasses
import functools
import itertools
import logging
import os
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from czsl_bench.data.csv_files import MAX_BYTES, MAX_ROWS, read_limited, tidy
from czsl_bench.data.file_names import portable_path
from czsl_bench.data.labels_csv import tidy_path
from czsl_bench.data.split import SPLITS, MissingFiles, NamedPair, Split
from czsl_bench.errors import UserError, format_size, list_names, pluralize
from czsl_bench.files import read_text

LISTS = "compositional-split-natural"
METADATA = f"metadata_{LISTS}.t7"
PAIR_LISTS = {split_name: f"{LISTS}/{split_name}_pairs.txt" for split_name in SPLITS}
DERIVED = f"{LISTS}/DERIVED.txt"  # names the lists that `data fetch` made from the metadata's rows
IMAGES_FROM = "images_from.txt"  # holds the path of another dataset, whose images this one uses
IMAGE_FOLDERS = ("images", "_images")
_IN_ARCHIVES = ("", "ut-zap50k-images/", "release_dataset/images/")  # the folders above the images in the archives
_LEVELS_SEARCHED = 4
_HEADERS = {(attr, obj) for attr in ("attr", "attribute") for obj in ("obj", "object")}
log = logging.getLogger(__name__)


def is_standard(root: Path) -> bool:
    """Returns whether a folder has the metadata file or the pair lists of the standard layout."""
    return (root / METADATA).exists() or (root / LISTS).is_dir()


def folders_under(tree: Path) -> Iterator[Path]:
    """Yields the folders in which unpacking may have left a dataset, nearest first. It does not enter image folders."""
    level = [tree]
    for _ in range(_LEVELS_SEARCHED):
        yield from level
        level = [
            child
            for folder in level
            if folder.name not in IMAGE_FOLDERS
            for child in sorted(folder.glob("*/"))
            if not child.name.startswith((".", "__")) and os.access(child, os.R_OK | os.X_OK)
        ]
    yield from level


def read_pairs(path: Path) -> dict[NamedPair, int]:
    """Returns each pair of a pair list with its line number. Headers, comments and a separate title are skipped."""
    # A spreadsheet leaves separators after a row's last cell, quotes for an empty row, and perhaps a `sep=` line.
    lines = {
        number: line.rstrip(",;\t ")
        for number, line in enumerate(read_limited(path).split("\n"), start=1)
        if line.strip(',;\t "') and not line.startswith(("sep=", "#"))
    }
    # Names may hold spaces only where most lines have some other separator.
    separator = next((mark for mark in "+\t;," if sum(mark in line for line in lines.values()) > len(lines) / 2), None)
    cells = {
        number: tuple(tidy(name.strip().strip('"')) for name in line.split(separator) if name.strip())
        for number, line in lines.items()
    }
    numbers = dict.fromkeys(number for number, names in cells.items() if len(names) == 2 and names not in _HEADERS)
    if not numbers:
        raise UserError(f"{path} lists no pair. Write one pair on each line, as 'attr obj' or 'attr+obj'.")
    for number, names in cells.items():
        if len(names) != 2 and number + 1 >= next(iter(numbers)):
            raise UserError(
                f"{path}, line {number}: '{lines[number]}' is not a pair. Write 'attr obj' or 'attr+obj'; "
                "start a title with #."
            )
    return {(cells[number][0], cells[number][1]): number for number in numbers}


class _NumpyType:
    """Replaces numpy.dtype, so that NumPy's strings are read without running any of NumPy's unpickling code."""

    def __init__(self, code: object, *_: object) -> None:
        self.is_text = str(code).startswith("U")
        self.encoding = "utf-32-le"

    def __setstate__(self, state: tuple) -> None:
        self.encoding = "utf-32-be" if state[1] == ">" else "utf-32-le"


def _numpy_text(kind: _NumpyType, content: bytes) -> str | None:
    """Replaces the function that unpickles NumPy's scalars. It ignores numbers, because we read only text fields."""
    return content.decode(kind.encoding).rstrip("\0") if kind.is_text else None


def read_metadata(path: Path) -> list[dict[str, Any]]:
    """Returns the rows of a metadata file, without unsafe unpickling."""
    import torch

    stand_ins: list[Any] = [(_numpy_text, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    try:
        if _unpacked_size(path) > MAX_BYTES:
            raise UserError(f"{path} holds more than {format_size(MAX_BYTES)}, which is the limit. Use fewer rows.")
        with torch.serialization.safe_globals([*stand_ins, (_NumpyType, "numpy.dtype")]):
            rows = torch.load(path, weights_only=True)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it needs {needed[1]}" if needed else "it is damaged, or holds more than plain data"
        raise UserError(
            f"{path} is refused: {cause}, and unpickling that unsafely could run code. "
            "Get the file again, or save it as a list of dicts of text."
        ) from None
    except (RuntimeError, EOFError, OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile):
        raise UserError(f"{path} is damaged, or was not written by torch.save. Get the file again.") from None
    if not isinstance(rows, list) or len(rows) > MAX_ROWS:
        raise UserError(f"{path} must hold a list of at most {MAX_ROWS:,} rows. Check that it is the metadata file.")
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, dict) or not all(
            isinstance(row.get(key), str) for key in ("image", "attr", "obj", "set")
        ):
            raise UserError(f"{path}, row {number}: each row needs text under image, attr, obj and set.")
    return rows


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_lists(root: Path) -> dict[str, dict[NamedPair, int]]:
    """Returns the pair lists of train, val and test."""
    return {split_name: read_pairs(root / name) for split_name, name in PAIR_LISTS.items()}


def _refuse_titles(root: Path, rows: list[dict[str, Any]], pairs: Mapping[str, Mapping[NamedPair, int]]) -> None:
    """Raises UserError for a two-word title. It looks like a pair, but no image or other pair has its words."""
    uses = Counter(word for pair in set().union(*pairs.values()) for word in enumerate(pair))
    known = {word for word, pairs_with_it in uses.items() if pairs_with_it > 1}
    known |= {(side, tidy(name)) for side, key in enumerate(("attr", "obj")) for name in {row[key] for row in rows}}
    for split_name, lines in pairs.items():
        for place, (pair, line) in enumerate(lines.items()):
            unknown_words = len(set(enumerate(pair)) - known)
            if unknown_words >= (2 if place else 1):  # the first line is the most likely to be a title
                raise UserError(
                    f"{root / PAIR_LISTS[split_name]}, line {line}: '{' '.join(pair)}' has a word that no image and no "
                    "other "
                    "pair has. Start a title with #." + ("" if place else " If it is a pair, move it down a line.")
                )


def used_rows(
    root: Path, rows: list[dict[str, Any]], pairs: Mapping[str, Collection[NamedPair]]
) -> Iterator[tuple[dict[str, Any], NamedPair, int]]:
    """Yields the metadata rows that are in a split, each with its pair and its index in SPLITS."""
    listed = {pair for split_name in SPLITS for pair in pairs[split_name]}
    tidy_once = functools.cache(tidy)
    for number, row in enumerate(rows, start=1):
        pair = (tidy_once(row["attr"]), tidy_once(row["obj"]))
        split_name = tidy_once(row["set"])
        if row["attr"] == "NA" or split_name == "na" or pair not in listed:
            continue
        if split_name not in SPLITS:
            raise UserError(f"{root / METADATA}, row {number}: the set is '{row['set']}', not train, val, test or NA.")
        yield row, pair, SPLITS.index(split_name)


def read_standard(root: Path) -> Split:
    """Reads the labels of a dataset in the standard layout."""
    if lacking := [name for name in (METADATA, *PAIR_LISTS.values()) if not (root / name).is_file()]:
        raise MissingFiles(
            f"{root} lacks {list_names(lacking)}. The metadata and the three pair lists come with the split."
        )
    if (root / DERIVED).exists():
        log.warning(
            f"{root.name}: pair lists were derived from the metadata's rows. Pairs without images cannot be recovered, "
            "so there may be fewer candidates than in the published split. Give the real lists to `data fetch --from`."
        )
    pairs = read_lists(root)
    rows = read_metadata(root / METADATA)
    _refuse_titles(root, rows, pairs)
    image_root = _image_root(root)
    finder = ImageFinder(image_root)
    images, listed_as, labels, split_indices = [], [], [], []
    for row, pair, split_index in used_rows(root, rows, pairs):
        images.append(finder.find(row) or finder.expected(row))
        listed_as.append(tidy_path(row["image"]))
        labels.append(pair)
        split_indices.append(split_index)
    if len(images) < len(rows):
        log.info(f"{root.name}: {pluralize(len(rows) - len(images), 'row')} left out, as NA or in no pair list.")
    split = Split.from_names(image_root, images, labels, split_indices, pairs)
    return dataclasses.replace(split, listed_as=np.array(listed_as, dtype=object))


def _image_root(root: Path) -> Path:
    """Returns the dataset folder that holds the images: `root` itself, unless it names another."""
    pointer = root / IMAGES_FROM
    if not pointer.is_file():
        return root.resolve()
    other = (root / read_text(pointer).strip()).resolve()
    if not other.is_dir():
        raise UserError(f"{root} uses the images of {other}, which is not there. Restore it, or correct {pointer}.")
    return other


def image_forms(row: dict[str, Any]) -> list[str]:
    """Returns the possible paths of a row's image. Those that the released scripts' renaming gives come first."""
    folder, slash, name = tidy_path(row["image"]).rpartition("/")
    folders = [folder, folder.replace(" ", "_"), folder.replace("_", " ")]
    forms = [f"images/{form}{slash}{name}" for form in dict.fromkeys(folders)]
    if isinstance(row.get("_image"), str):
        forms.append(f"_images/{tidy_path(row['_image'])}")
    return forms


class ImageFinder:
    """Finds the file of each row under a dataset's folder. Make a new one after files have been added."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # Users also unpack an archive as it is, into either folder.
        places = (f"{top}/{inside}" for inside in _IN_ARCHIVES for top in IMAGE_FOLDERS)
        self.places = [place for place in places if (root / place).is_dir()]

    def find(self, row: dict[str, Any]) -> str | None:
        """Returns the file's path relative to the root, or None if the file is missing."""
        forms = image_forms(row)
        unpacked = (place + form.partition("/")[2] for place in self.places for form in forms)
        for path in itertools.chain(forms, unpacked):
            if os.path.exists(os.path.join(self.root, path)):
                return path
            portable = portable_path(path)  # on every system, so that a folder made on Windows can be copied
            if portable != path and os.path.exists(os.path.join(self.root, portable)):
                return portable
        return None

    def expected(self, row: dict[str, Any]) -> str:
        """Returns the path under which a missing file is reported, in the layout that the folder has."""
        forms = image_forms(row)
        return next((form for form in forms if form.startswith(tuple(self.places))), forms[0])
