"""Makes a compositional split from labelled photos."""

import csv
import io
import logging
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from czsl_bench.data.csv_files import as_text, tidy
from czsl_bench.data.duplicates import pixel_keys
from czsl_bench.data.labels_csv import ALIASES, also_column, also_names, read_image_rows, tidy_path
from czsl_bench.data.split import NamedPair
from czsl_bench.errors import UserError, list_names, pluralize
from czsl_bench.files import digest, write_atomically

_ATTEMPTS = 50
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shares:
    """The fractions of the data that are held out of training."""

    unseen_pairs: float = 0.25  # of all pairs, for val and test together
    seen_images: float = 0.3  # of each training pair's images, for val and test together
    new_words: float = 0.0  # of the attributes, and of the objects, that are never seen in training


Also = Mapping[str, Collection[NamedPair]]  # for each unit, the pairs that the `also` column adds to its photos


class _Attempt:
    """One random attempt at a split. It moves units, which are sets of photos that stay together, out of train."""

    def __init__(self, units: dict[str, Counter[NamedPair]], also: Also, shares: Shares, *seed: int) -> None:
        self.units = units
        self.also = also
        self.shares = shares
        self.seed = seed
        self.split_of = dict.fromkeys(units, "train")
        self.units_of: dict[NamedPair, list[str]] = defaultdict(list)
        self.trained: Counter[NamedPair] = Counter()
        for name, pairs in units.items():
            self.trained.update(pairs)
            for pair in pairs:
                self.units_of[pair].append(name)
        for name, shown in also.items():
            for pair in self.trained.keys() & shown - units[name].keys():
                self.units_of[pair].append(name)
        self.trained_words = self._words(self.trained)
        self._hold_out_words()
        self.kept_words = set(+self.trained_words)
        self._hold_out_pairs()
        self._hold_out_photos_of_unseen_pairs()
        self._hold_out_images()

    @staticmethod
    def _words(pairs: Counter[NamedPair]) -> Counter[tuple[int, str]]:
        words: Counter[tuple[int, str]] = Counter()
        for pair, images in pairs.items():
            words.update(dict.fromkeys(enumerate(pair), images))
        return words

    def _move(self, names: Sequence[str], split_name: str) -> None:
        for name in names:
            self.split_of[name] = split_name
            self.trained.subtract(self.units[name])
            self.trained_words.subtract(self._words(self.units[name]))

    def _hold_out_words(self) -> None:
        """Chooses the new words.

        The pairs of each kind (new attribute, object or both) alternate between test and val.
        """
        new: list[set[str]] = []
        for side in (0, 1):
            words = sorted({pair[side] for pair in self.units_of}, key=lambda word: digest(self.seed, side, word))
            wanted = max(round(self.shares.new_words * len(words)), 1) if self.shares.new_words else 0
            new.append(set(words[:wanted]))
        held: Counter[tuple[bool, bool]] = Counter()
        for pair in sorted(self.units_of, key=lambda pair: digest(self.seed, pair)):
            kind = (pair[0] in new[0], pair[1] in new[1])
            if any(kind):
                self._move(
                    [name for name in self.units_of[pair] if self.split_of[name] == "train"],
                    ("test", "val")[held[kind] % 2],
                )
                held[kind] += 1
        for name, shown in self.also.items():
            if self.split_of[name] == "train" and any(attr in new[0] for attr, _ in shown):
                self._move([name], "test")

    def _hold_out_photos_of_unseen_pairs(self) -> None:
        """Holds out training photos whose `also` column shows a pair that has lost its last training image."""
        while leaving := [
            (name, self.split_of[self.units_of[pair][0]])
            for name, shown in self.also.items()
            for pair in sorted(shown)
            if self.split_of[name] == "train" and pair in self.units_of and not self.trained[pair]
        ]:
            for name, split_name in dict(leaving).items():
                self._move([name], split_name)

    def _hold_out_pairs(self) -> None:
        pairs = [pair for pair in self.units_of if self.trained[pair]]
        wanted = max(round(self.shares.unseen_pairs * len(pairs)), 2)
        held = 0
        for pair in sorted(pairs, key=lambda pair: digest(self.seed, pair)):
            split_name = ("test", "val")[held % 2]
            names = self.units_of[pair]
            if held == wanted or any(self.split_of[name] not in ("train", split_name) for name in names):
                continue
            leaving = [name for name in names if self.split_of[name] == "train"]
            lost: Counter[NamedPair] = Counter()
            for name in leaving:
                lost.update(self.units[name])
            if all(self.trained_words[word] > images for word, images in self._words(lost).items()):
                self._move(leaving, split_name)
                held += 1

    def _hold_out_images(self) -> None:
        allowance = {pair: max(round(self.shares.seen_images * images), 1) for pair, images in self.trained.items()}
        given: Counter[Hashable] = Counter()
        for name in sorted(self.units, key=lambda name: digest(self.seed, name)):
            pairs = self.units[name]
            if self.split_of[name] == "train" and all(
                allowance[p] > 0 and self.trained[p] > n for p, n in pairs.items()
            ):
                split_name = min(
                    ("test", "val"),
                    key=lambda split_name: (sum(given[split_name, p] for p in pairs), given[split_name]),
                )
                self._move([name], split_name)
                for pair, images in pairs.items():
                    allowance[pair] -= images
                    given.update({split_name: images, (split_name, pair): images})

    def valid(self) -> bool:
        """Returns whether train keeps its words and two pairs, and val and test have both seen and unseen pairs."""
        kinds = {
            (split_name, self.trained[pair] > 0)
            for name, split_name in self.split_of.items()
            for pair in self.units[name]
        }
        return (
            len(+self.trained) >= 2
            and self.kept_words <= set(+self.trained_words)
            and all((split_name, seen) in kinds for split_name in ("val", "test") for seen in (True, False))
        )


def _unit_names(images: Sequence[str], ties: Sequence[Sequence[Hashable]]) -> list[str]:
    """Returns each row's unit, named after its first image. Rows that share a tie, even indirectly, form one unit."""
    numbers: dict[Hashable, int] = {}
    edges = [(row, len(images) + numbers.setdefault(tie, len(numbers))) for row, own in enumerate(ties) for tie in own]
    size = len(images) + len(numbers)
    graph = coo_array((np.ones(len(edges), dtype=bool), tuple(np.array(edges).T)), shape=(size, size))
    components = connected_components(graph, directed=False)[1][: len(images)].tolist()
    names = {component: image for image, component in sorted(zip(images, components, strict=True), reverse=True)}
    return [names[component] for component in components]


def assign(
    labels: Sequence[NamedPair], units: Sequence[str], shares: Shares, seed: int, also: Also | None = None
) -> list[str]:
    """Returns each row's split. The result does not depend on the order of the rows or on a library's version."""
    contents: dict[str, Counter[NamedPair]] = defaultdict(Counter)
    for pair, unit in zip(labels, units, strict=True):
        contents[unit][pair] += 1
    for number in range(_ATTEMPTS):
        if (attempt := _Attempt(contents, also or {}, shares, seed, number)).valid():
            return [attempt.split_of[unit] for unit in units]
    raise UserError(
        "No valid split was found. It needs two pairs whose attribute and object also occur in other pairs, and "
        "training pairs with photos (or groups) to spare. Add photos, merge rare names, or use smaller groups."
    )


def _identities(source: Path, images: Sequence[str]) -> list[int | str]:
    """Returns each image's pixel key, or its name if the image cannot be read."""
    keys = [key if isinstance(key, int) else None for key in pixel_keys([source.parent / name for name in images])]
    missing = sorted({name for name, key in zip(images, keys, strict=True) if key is None})
    if not any(os.path.isfile(source.parent / name) for name in images):
        raise UserError(
            f"None of the images of {source} was found: {list_names(missing, 3)}. "
            f"Write their paths relative to {source.parent.resolve()}, or move the file."
        )
    if missing:
        log.warning(
            f"{pluralize(len(missing), 'image')} missing or unreadable under {source.parent.resolve()}: "
            f"{list_names(missing)}. "
            "The rows are kept, but the split cannot be used until the files are there and can be read."
        )
    return [key or name for name, key in zip(images, keys, strict=True)]


def split_file(source: Path, output: Path, seed: int, shares: Shares, group: str | None, replace: bool) -> None:
    """Reads the labels in `source`, and writes them to `output` with a new `set` column."""
    named_group = [group] if group else []
    table = read_image_rows(source, named_group, may_be_empty=named_group)
    rows = [cells for _, cells in table.rows]
    columns = [tidy(cell) for cell in table.header]
    if not rows:
        raise UserError(f"{source} has a header and no rows. Add a row for each image.")
    image, attr, obj = (table.column(name) for name in ("image", "attr", "obj"))
    group = group or ("group" if "group" in columns else None)
    group_column = table.column(group) if group else None
    images = [tidy_path(cells[image]) for cells in rows]
    ties: list[list[Hashable]] = [[("image", key)] for key in _identities(source, images)]
    for own, cells in zip(ties, rows, strict=True):
        if group_column is not None and cells[group_column]:
            own.append(("group", tidy(cells[group_column])))
    labels = [(tidy(cells[attr]), tidy(cells[obj])) for cells in rows]
    units = _unit_names(images, ties)
    also: dict[str, set[NamedPair]] = defaultdict(set)
    if (also_index := also_column(table)) is not None:
        for cells, unit, (_, shown) in zip(rows, units, labels, strict=True):
            also[unit] |= {(name, shown) for name in also_names(cells[also_index], str(source))}
    split_names = assign(labels, units, shares, seed, dict(sorted(also.items())))

    kept = [index for index, name in enumerate(columns) if name != "set"]
    if len(kept) < len(columns):
        log.warning(f"{source} already has a 'set' column. The output has the new one in its place.")
    buffer = io.StringIO()
    source_folder = source.parent.resolve()
    output_folder = output.parent.resolve()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow([*(columns[i] if i in (image, attr, obj) else as_text(table.header[i]) for i in kept), "set"])
    for cells, name, split_name in zip(rows, images, split_names, strict=True):
        cells[image] = (
            name
            if source_folder == output_folder or os.path.isabs(name)
            else os.path.relpath(source_folder / name, output_folder)
        )
        writer.writerow([*(as_text(cells[index]) for index in kept), split_name])
    if output.exists() and not replace and output.read_bytes() != buffer.getvalue().encode():
        raise UserError(f"{output} exists, and is not this split. Choose another --output, or replace it with --force.")
    write_atomically(output, buffer.getvalue())
    if (source_folder / ALIASES).exists() and not (output_folder / ALIASES).exists():
        shutil.copyfile(source_folder / ALIASES, output_folder / ALIASES)
