"""Finds and loads the dataset that the user gives by a name, a folder or a labels CSV."""

import importlib
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from czsl_bench.config.cards import DatasetCard
from czsl_bench.config.settings import Paths
from czsl_bench.data.csv_files import SPREADSHEETS, tidy
from czsl_bench.data.dataset import Dataset
from czsl_bench.data.editions import wrong_edition
from czsl_bench.data.labels_csv import is_labels_file, read_aliases, read_labels
from czsl_bench.data.split import MissingFiles, Split
from czsl_bench.data.standard import LISTS, METADATA, folders_under, is_standard, read_standard
from czsl_bench.errors import UserError, list_names, suggestion
from czsl_bench.files import Lock
from czsl_bench.plugins import registry

LABELS = "labels.csv"
_TABLES = (".csv", ".tsv")


@dataclass(frozen=True)
class Location:
    """Where a dataset is stored, with its name and its card."""

    name: str
    path: Path  # a labels CSV or a folder in the standard layout
    card: DatasetCard


def locate(wanted: str, paths: Paths) -> Location:
    """Returns the location of the dataset that `wanted` names. Raises UserError if there is none."""
    catalogue = registry.datasets()
    if wanted in catalogue:
        return _registered(registry.only(catalogue[wanted], "dataset"), paths)
    path = Path(wanted).expanduser().absolute()
    if not path.exists():
        if path.suffix or len(Path(wanted).parts) > 1:
            raise UserError(f"There is no file or folder {wanted}. Give a labels CSV, a dataset's folder or its name.")
        raise UserError(f"There is no dataset '{wanted}', and no folder of that name. {suggestion(wanted, catalogue)}")
    path = _dataset_path(path, [path.name])
    name = (path.parent if path.is_file() else path).resolve().name
    if path.is_file() and path.name != LABELS:
        beside = (other for other in path.parent.iterdir() if other != path and other.suffix.lower() in _TABLES)
        name = f"{name}-{path.stem}" if any(map(is_labels_file, beside)) else name
    if path.is_dir():
        for known, card in published_cards().items():
            if name.lower() in (known, *card.folder_names):
                return Location(known, path, card)
    return Location(name, path, DatasetCard())


def name_of(wanted: str) -> str:
    """Returns the name under which a dataset's results are stored. The dataset need not exist."""
    path = Path(wanted).expanduser()
    holds_data = path.is_file() or _holds_a_dataset(path) or len(nested_datasets(path, [path.name])) == 1
    return locate(wanted, Paths()).name if holds_data and wanted not in registry.datasets() else wanted


def _registered(entry: registry.Entry, paths: Paths) -> Location:
    assert entry.path is not None
    card = registry.dataset_card(entry)
    if card.generator:
        return Location(
            entry.name, _generated(card.generator, paths.cache / "datasets" / f"{entry.name}-{card.version}"), card
        )
    places = [entry.path.parent / Path(card.path).expanduser()] if card.path else []
    places = places or [paths.data / name for name in (entry.name, *card.folder_names)]
    for place in places:
        if place.exists():
            try:
                return Location(entry.name, _dataset_path(place, [entry.name, *card.folder_names]), card)
            except MissingFiles as error:
                raise _with_fetch_hint(error, entry.name, card) from None
    fix = f"Get it with `czsl-bench data fetch {entry.name}`" if card.archives else f"Correct `path` in {entry.path}"
    raise UserError(f"The dataset {entry.name} is not at {places[0]}. {fix}, or set paths.data to the folder above it.")


def _with_fetch_hint(error: MissingFiles, name: str, card: DatasetCard) -> MissingFiles:
    fix = f" In paths.data, `czsl-bench data fetch {name}` adds the missing files." if card.archives else ""
    return MissingFiles(f"{error}{fix}")


def _holds_a_dataset(folder: Path) -> bool:
    return is_standard(folder) or (folder / LABELS).is_file()


def nested_datasets(tree: Path, names: Collection[str]) -> list[Path]:
    """Returns the datasets in or below a folder, as in cgqa/cgqa. Those with one of `names` are preferred."""
    found = [folder for folder in folders_under(tree) if _holds_a_dataset(folder)]
    return [folder for folder in found if folder.name.lower() in map(str.lower, names)] or found


def _dataset_path(path: Path, names: Collection[str] = ()) -> Path:
    """Returns the labels CSV or the standard-layout folder that is at or below `path`."""
    if path.is_file():
        return path
    found = [path] if _holds_a_dataset(path) else nested_datasets(path, names)
    if len(found) > 1:
        raise UserError(
            f"{path} holds several datasets: {list_names(f.relative_to(path) for f in found)}. Give one of them."
        )
    if found:
        return found[0] if is_standard(found[0]) else found[0] / LABELS
    if spreadsheet := next((file for suffix in SPREADSHEETS for file in path.glob(f"labels{suffix}")), None):
        return spreadsheet  # reading it gives an error that names its format
    raise MissingFiles(
        f"{path} holds no dataset. It needs a {LABELS}, or {METADATA} beside the folders {LISTS} and images."
    )


def _generated(generator: str, folder: Path) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Lock(Path(f"{folder}.lock"), f"drawing the dataset in {folder}"):
        if not folder.exists():
            scratch = Path(f"{folder}.partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            module, _, function = generator.partition(":")
            try:
                draw = getattr(importlib.import_module(module), function)
            except (ImportError, AttributeError, ValueError) as error:
                raise UserError(f"Cannot import the generator '{generator}' ({error}). Correct the card.") from None
            draw(scratch)
            scratch.rename(folder)
    return _dataset_path(folder)


def published_cards() -> dict[str, DatasetCard]:
    """Returns the cards of the built-in datasets that have published counts, by name."""
    built_in = [
        entry for entries in registry.datasets().values() for entry in entries if entry.package == registry.BUILT_IN
    ]
    return {entry.name: card for entry in built_in if (card := registry.dataset_card(entry)).counts}


def agrees(counts: Mapping[str, int], published: Mapping[str, int]) -> bool:
    """Returns whether `published` is not empty and all of its values equal those in `counts`."""
    return bool(published) and all(counts.get(key) == value for key, value in published.items())


def read_split(location: Location) -> tuple[Location, Split]:
    """Returns the location and the labels. A published dataset in a folder of any name is recognised by its counts."""
    if location.path.is_file():
        return location, read_labels(location.path)
    split = read_standard(location.path)
    if location.card == DatasetCard():
        sizes = {key: split.counts()[key] for key in ("attrs", "objs", "train_pairs")}
        for name, card in published_cards().items():
            if any(agrees(counts, sizes) for counts in (card.counts, *card.other_versions.values())):
                return Location(name, location.path, card), split
    return location, split


def load_dataset(location: Location) -> tuple[Location, Dataset]:
    """Reads a dataset's labels, aliases and image files. The returned location may name a published dataset."""
    try:
        location, split = read_split(location)
        aliases = {tidy(name): tidy(words) for name, words in location.card.aliases.items()}
        folder = location.path if location.path.is_dir() else split.folder
        aliases |= read_aliases(folder, {*split.attrs, *split.objs})
        dataset = Dataset.from_split(location.name, split, location.card.k, aliases)
        return location, replace(dataset, keeps_standard=location.card in published_cards().values())
    except MissingFiles as error:
        if message := wrong_edition(location.path, location.card):
            raise MissingFiles(f"{error} {message}") from None
        raise _with_fetch_hint(error, location.name, location.card) from None
