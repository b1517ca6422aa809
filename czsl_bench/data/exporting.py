"""Writes a dataset in the standard layout, which the released CZSL scripts and their forks read."""

import csv
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from czsl_bench.config.cards import DatasetCard
from czsl_bench.data.dataset import Dataset
from czsl_bench.data.labels_csv import ALIASES
from czsl_bench.data.split import SPLITS, Split
from czsl_bench.data.standard import METADATA, PAIR_LISTS
from czsl_bench.errors import UserError, list_names, pluralize
from czsl_bench.files import require_disk


def export_dataset(dataset: Dataset, card: DatasetCard, output: Path) -> list[str]:
    """Writes the folder atomically. Returns a warning for each thing that the layout cannot store."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} already exists and is not an empty folder. Give --output a new folder.")
    split = dataset.split
    separator = _separator(split)
    names = _image_names(dataset)
    needed = sum((split.folder / image).stat().st_size for image in names)
    require_disk(output.parent, needed, "The exported dataset", "Choose another --output.")
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=output.parent) as scratch:
        folder = Path(scratch, "dataset")
        for image, name in names.items():
            (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(split.folder / image, folder / "images" / name)
        _write_labels(folder, split, names, separator)
        if dataset.aliases:
            with (folder / ALIASES).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("name", "words"), *_used_aliases(dataset)])
        if output.exists():
            output.rmdir()
        folder.rename(output)
    return list(_lost_information(dataset, card, separator))


def _separator(split: Split) -> str:
    """Returns the separator for the pair lists. The scripts split a line at a space, or at a + for VAW-CZSL."""
    names = [*split.attrs, *split.objs]
    if unwritable := [name for name in names if name.startswith("#") or set(name) & set('+,;"')]:
        raise UserError(
            f'A pair list cannot hold the names {list_names(unwritable)}. Rename them without + , ; " or #.'
        )
    return "+" if any(" " in name for name in names) else " "


def _image_names(dataset: Dataset) -> dict[str, str]:
    """Returns each file's name under images/. A name that leads outside it, or is already used, is replaced."""
    names: dict[str, str] = {}
    taken = set()
    for image, key in zip(dataset.split.images, dataset.keys.tolist(), strict=True):
        if image not in names:
            path = PurePosixPath(image.removeprefix("images/"))
            if path.is_absolute() or ".." in path.parts or ":" in str(path) or str(path).lower() in taken:
                path = PurePosixPath("renamed", f"{len(names)}-{key % 2**32:08x}{path.suffix}")
            names[image] = str(path)
            taken.add(str(path).lower())
    return names


def _write_labels(folder: Path, split: Split, names: dict[str, str], separator: str) -> None:
    import torch

    for split_name, name in PAIR_LISTS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        lines = [f"{attr}{separator}{obj}\n" for attr, obj in split.names(split.pairs[split_name])]
        (folder / name).write_bytes("".join(lines).encode())
    rows = [
        {"image": names[image], "attr": attr, "obj": obj, "set": SPLITS[index]}
        for image, (attr, obj), index in zip(
            split.images, split.names(split.labels), split.split_indices.tolist(), strict=True
        )
    ]
    torch.save(rows, folder / METADATA)


def _used_aliases(dataset: Dataset) -> list[tuple[str, str]]:
    names = {*dataset.split.attrs, *dataset.split.objs}
    return [(name, words) for name, words in dataset.aliases.items() if name in names]


def _lost_information(dataset: Dataset, card: DatasetCard, separator: str) -> Iterator[str]:
    split = dataset.split
    if separator == "+":
        yield "Some names have a space, so the pair lists put + between the two names. A script must split at the +."
    if split.also is not None:
        images = pluralize(int(np.any(split.also >= 0, axis=1).sum()), "image")
        yield f"The layout has no column `also`, so the other true attributes of {images} are left out."
    if dataset.k != 1:
        yield f"The layout cannot say that this dataset is evaluated at k = {dataset.k}."
    if card.protocol:
        yield f"The layout cannot hold the card's protocol: {list_names(card.protocol)}. Set these yourself."
    if dataset.aliases:
        yield f"The aliases of the names are in {ALIASES}, which only czsl-bench reads."
