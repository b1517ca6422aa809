"""Reads a dataset's labels CSV and its aliases.csv."""

import dataclasses
import functools
import logging
import os
import posixpath
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from czsl_bench.data.csv_files import CsvFile, read_csv, tidy
from czsl_bench.data.images import OTHER_FORMATS, SUFFIXES
from czsl_bench.data.split import SPLITS, NamedPair, Split, padded
from czsl_bench.errors import UserError, list_names

ALIASES = "aliases.csv"
MOST_ATTRIBUTES = 64  # of one image
_SPLIT_BY_SPELLING = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}
_IMAGE_SUFFIX = re.compile("|".join(map(re.escape, [*SUFFIXES, *OTHER_FORMATS])), re.IGNORECASE)
log = logging.getLogger(__name__)


def tidy_path(image: str) -> str:
    """Returns a normalised path with forward slashes."""
    return posixpath.normpath(image.replace("\\", "/"))


def read_image_rows(path: Path, columns: Sequence[str], may_be_empty: Sequence[str] = ()) -> CsvFile:
    """Opens a CSV file that must have the columns image, attr and obj, as well as `columns`."""

    def is_an_image(cell: str) -> bool:
        return bool(_IMAGE_SUFFIX.search(cell)) or os.path.isfile(path.parent / tidy_path(cell))

    required = ["image", "attr", "obj", *columns]
    table = read_csv(path, required, is_an_image, may_be_empty)
    if len(table.header) >= 2 * len(required) and any(map(_IMAGE_SUFFIX.search, table.header)):
        raise UserError(
            f"{path}, line {table.header_line}: the header and a row are on the same line. Put a line break between "
            "them."
        )
    return table


def read_labels(path: Path) -> Split:
    """Reads a labels CSV, which has the columns image, attr, obj and set, and optionally `also`."""
    table = read_image_rows(path, ["set"])
    image, attr, obj, set_column = (table.column(name) for name in ("image", "attr", "obj", "set"))
    tidy_once = functools.cache(tidy)
    images: list[str] = []
    labels: list[NamedPair] = []
    split_indices: list[int] = []
    pairs: dict[str, set[NamedPair]] = {name: set() for name in SPLITS}
    also: list[list[str]] = []
    also_index = also_column(table)
    for line, cells in table.rows:
        index = _SPLIT_BY_SPELLING.get(tidy_once(cells[set_column]))
        if index is None:
            raise UserError(f"{path}, line {line}: the set is '{cells[set_column]}'. Write train, val or test.")
        images.append(tidy_path(cells[image]))
        labels.append((tidy_once(cells[attr]), tidy_once(cells[obj])))
        split_indices.append(index)
        if also_index is not None:
            also.append(also_names(cells[also_index], f"{path}, line {line}"))
        pairs[SPLITS[index]].add(labels[-1])
    if not images:
        raise UserError(f"{path} has a header and no rows. Add a row for each image.")
    split = Split.from_names(path.parent.resolve(), images, labels, split_indices, pairs)
    known = {name: index for index, name in enumerate(split.attrs)}
    if unknown := sorted({name for names in also for name in names} - known.keys()):
        log.warning(
            f"{path}: 'also' has {list_names(unknown)}, which no row has as its attribute. These names are ignored."
        )
    return dataclasses.replace(split, also=padded([{known[name] for name in names if name in known} for names in also]))


def also_column(table: CsvFile) -> int | None:
    """Returns the index of the optional `also` column, which lists an image's other true attributes."""
    return table.column("also") if "also" in map(tidy, table.header) else None


def also_names(cell: str, where: str) -> list[str]:
    """Returns the attribute names in a cell of the `also` column. `where` names the cell in an error."""
    names = list(filter(None, map(tidy, re.split("[;,|]", cell))))
    if len(names) > MOST_ATTRIBUTES:
        raise UserError(f"{where}: 'also' has more than {MOST_ATTRIBUTES} attributes, which is the limit.")
    return names


def is_labels_file(path: Path) -> bool:
    """Returns whether a file has the header of a labels CSV."""
    with suppress(UserError, OSError):
        return bool(read_image_rows(path, ["set"]))
    return False


def read_aliases(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Returns the words to look up for each name, from the folder's aliases.csv if there is one."""
    path = folder / ALIASES
    if not path.exists():
        for other in folder.glob("[Aa][Ll][Ii][Aa][Ss][Ee][Ss].*"):
            log.warning(f"{other} is not read. If it holds aliases, save it as {ALIASES}.")
        return {}
    table = read_csv(path, ["name", "words"], lambda cell: tidy(cell) in names)
    aliases: dict[str, str] = {}
    for line, cells in table.rows:
        name, words = tidy(cells[table.column("name")]), tidy(cells[table.column("words")])
        if aliases.setdefault(name, words) != words:
            raise UserError(f"{path}, line {line}: '{name}' already stands for '{aliases[name]}'. Keep one row.")
    return aliases
