"""Assembles a dataset in the standard layout: first its labels, and then the images that the labels name.

A new dataset is built in a temporary folder, and moved into place when it is complete. An existing folder gets only the
files that it lacks.
"""

import itertools
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from czsl_bench.data import locations, standard, verify
from czsl_bench.data.editions import wrong_edition
from czsl_bench.data.fetching.archive_source import ArchiveSource, Unavailable
from czsl_bench.data.fetching.archives import unpack
from czsl_bench.data.fetching.merging import Merger
from czsl_bench.data.fetching.trees import Tree, Trees
from czsl_bench.data.file_names import portable_path
from czsl_bench.data.images import SUFFIXES
from czsl_bench.data.labels_csv import ALIASES, tidy_path
from czsl_bench.data.standard import DERIVED, IMAGE_FOLDERS, METADATA, PAIR_LISTS
from czsl_bench.errors import UserError, list_names, pluralize

log = logging.getLogger(__name__)


def fetch_dataset(archive_source: ArchiveSource) -> Path:
    """Fetches or completes a dataset, and returns its folder."""
    names = [archive_source.name, *archive_source.card.folder_names]
    place = next((path for name in names if (path := archive_source.data / name).exists()), None)
    if place is None:
        assembly = _Assembly(archive_source, archive_source.staging / archive_source.name, None)
        assembly.complete()
        return assembly.root.replace(archive_source.data / archive_source.name)
    nested = [] if standard.is_standard(place) else locations.nested_datasets(place, names)
    root = nested[0] if len(nested) == 1 else place
    if root.is_file() or ((root / locations.LABELS).exists() and not standard.is_standard(root)):
        raise UserError(f"{root} exists, but is not {archive_source.name} as it is published. Move it away first.")
    assembly = _Assembly(archive_source, root, place)
    may_bring_real_lists = (root / DERIVED).exists() and (archive_source.brought or archive_source.urls)
    if not may_bring_real_lists and assembly.is_complete():
        log.info(f"{archive_source.name} is already in {root}. To fetch it again, remove that folder.")
        return root
    log.info(f"Adding the missing files to {root}.")
    try:
        assembly.complete()
    except BaseException:
        assembly.merger.undo()
        raise
    return root


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


class _Assembly:
    def __init__(self, archive_source: ArchiveSource, root: Path, place: Path | None) -> None:
        """`place` is the user's incomplete folder, if there is one. It is `root` or a folder above it."""
        self.archive_source = archive_source
        self.card = archive_source.card
        self.root = root
        self.place = place
        self.trees = Trees(archive_source)
        self.merger = Merger(archive_source.staging)
        self.gave_split: set[Path | None] = set()  # the --from paths that supplied labels; None for other sources
        self.gave_images: set[Path | None] = set()
        self.split_folders: set[Path] = set()
        # The archive with the labels comes first.
        self.unopened = sorted(self.card.archives, key=lambda key: self.card.archives[key].to)

    def is_complete(self) -> bool:
        return (
            self._has_metadata()
            and all(_has_content(self.root / f) for f in PAIR_LISTS.values())
            and not self._missing()
        )

    def complete(self) -> None:
        self.archive_source.staging.mkdir(exist_ok=True)
        self.root.mkdir(exist_ok=True)
        for path in self.archive_source.brought:
            self.trees.add(Tree(self.archive_source.opened(path, unpack), path))
        if self.place:
            self.trees.add(Tree(self.place.resolve(), None))
        self._get_split()
        self._get_images()
        self._copy_by_pair()
        if kept := sorted({path.relative_to(self.root) for path in self.merger.kept}):
            log.warning(
                f"{pluralize(len(kept), 'file')} came in two versions, and the first is kept: {list_names(kept)}."
            )
        location, dataset = locations.load_dataset(locations.Location(self.archive_source.name, self.root, self.card))
        for warning in verify.checks(dataset, location.card):
            log.warning(warning)

    def _download(self, key: str) -> Tree:
        tree = Tree(self.archive_source.downloaded(key, unpack), None)
        self.trees.add(tree)
        self.unopened.remove(key)
        return tree

    def _refuse_unused(self, unused: list[Path]) -> None:
        """Raises UserError if a --from path supplied nothing.

        This prevents a long download that the user meant to avoid.
        """
        if unused:
            fixes = " ".join(map(self.archive_source.by_hand, self.card.archives))
            raise UserError(f"{unused[0]} holds no part of {self.archive_source.name}. {fixes}")

    # The split

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return standard.read_metadata(self.root / METADATA)

    def _has_metadata(self) -> bool:
        try:
            return (self.root / METADATA).is_file() and bool(self.rows)
        except UserError:  # the file may be truncated; the error is raised later if no archive replaces it
            return False

    def _derived(self) -> list[str]:
        marker = self.root / DERIVED
        return [name for name in PAIR_LISTS.values() if name in marker.read_text()] if marker.exists() else []

    def _lacking_lists(self) -> list[str]:
        return [name for name in PAIR_LISTS.values() if not _has_content(self.root / name) or name in self._derived()]

    def _get_split(self) -> None:
        key = self.unopened[0]
        if self._search_for_split():
            return
        if not (self._has_metadata() and self.gave_split - {None}) or key in self.archive_source.urls:
            with_photos = {tree.brought for tree in self.trees.open if any(_photos(tree.folder))}
            self._refuse_unused(
                [path for path in self.archive_source.brought if path not in self.gave_split | with_photos]
            )
            try:
                self._download(key)
            except Unavailable as error:
                if not self._has_metadata():
                    cause = f"No {METADATA} was found. " if self.archive_source.brought or self.place else ""
                    if (self.root / METADATA).exists():
                        standard.read_metadata(self.root / METADATA)  # raises an error that explains the damage
                    raise UserError(f"{cause}{error}") from None
                log.warning(str(error))
            if self._search_for_split():
                return
        if not (self.root / METADATA).exists():
            raise UserError(
                f"{self.card.archives[key].file} does not hold {METADATA}. {self.archive_source.by_hand(key)}"
            )
        self._derive_lists()

    def _search_for_split(self) -> bool:
        for tree in self.trees:
            for source in self._split_folders(tree):
                self._take_split(source, tree)
            if tree is self.trees.open[-1] and self._has_metadata() and not self._lacking_lists():
                return True
        return False

    def _split_folders(self, tree: Tree) -> list[Path]:
        """Returns the tree's folders that hold labels.

        Several folders are accepted only as pieces of one download: they have the same name, or no file in common.
        """
        names = {
            self.archive_source.name,
            *self.card.folder_names,
            *(each.inside for each in self.card.archives.values()),
        }
        found = [folder for folder in locations.nested_datasets(tree.folder, names) if standard.is_standard(folder)]
        if tree.nesting:  # the user did not choose this archive, so it may be another dataset's
            others = {each for name, card in locations.published_cards().items() for each in (name, *card.folder_names)}
            found = [folder for folder in found if folder.name.lower() not in others - names]
        disjoint = all(
            sum((folder / file).exists() for folder in found) < 2 for file in (METADATA, *PAIR_LISTS.values())
        )
        return found if disjoint or len({folder.name for folder in found}) == 1 else []

    def _take_split(self, source: Path, tree: Tree) -> None:
        if source.samefile(self.root):
            return
        self.gave_split.add(tree.brought)
        self.split_folders.add(source)
        derived = self._derived()
        if derived and not (source / DERIVED).exists() and all(_has_content(source / name) for name in derived):
            for name in derived:
                self.merger.copy(source / name, self.root / name)
            self.merger.remove(self.root / DERIVED)
        for pattern in ("compositional-split*/", "metadata*.t7", ALIASES):
            for path in source.glob(pattern):
                self.merger.add(path, self.root / path.name)

    def _derive_lists(self) -> None:
        lacking = self._lacking_lists()
        rows = [row for row in self.rows if row["attr"] != "NA"]
        separator = "+" if any(re.search(r"\s", row["attr"] + row["obj"]) for row in rows) else " "
        self.merger.write(self.root / DERIVED, "Derived from the metadata's rows:\n" + "\n".join(lacking) + "\n")
        for split_name, name in PAIR_LISTS.items():
            if name in lacking:
                pairs = {
                    f"{row['attr']}{separator}{row['obj']}\n"
                    for row in rows
                    if row["set"].strip().lower() == split_name
                }
                self.merger.write(self.root / name, "".join(sorted(pairs)))

    # The images

    @cached_property
    def _used_rows(self) -> list[dict[str, Any]]:
        return [row for row, _, _ in standard.used_rows(self.root, self.rows, standard.read_lists(self.root))]

    def _missing(self) -> list[dict[str, Any]]:
        """Returns the rows without an image. Raises UserError if the other images are from another edition."""
        finder = standard.ImageFinder(self.root)
        missing = [
            row for row in self._used_rows if not (image := finder.find(row)) or not _has_content(self.root / image)
        ]
        if missing and (message := wrong_edition(self.root, self.card)):
            raise UserError(f"{self.archive_source.name} is incomplete: {self._describe(missing)} {message}")
        return missing

    def _describe(self, missing: list[dict[str, Any]]) -> str:
        names = list_names(map(self._name_in_archive, missing), 3)
        return f"{pluralize(len(missing), 'image')} of {len(self._used_rows):,} missing: {names}."

    def _name_in_archive(self, row: dict[str, Any]) -> str:
        archive = max(self.card.archives.values(), key=lambda each: each.to)
        image = tidy_path(row.get("_image", row["image"]) if archive.to == "_images" else row["image"])
        if self.card.rename == "underscores":
            folder, slash, name = image.rpartition("/")
            image = folder.replace("_", " ") + slash + name
        return posixpath.join(archive.inside, "" if archive.to else "images", image)

    def _get_images(self) -> None:
        searched = 0
        while missing := self._missing():
            for tree in itertools.islice(self.trees, searched, None):
                if self._take_images(tree):
                    missing = self._missing()
                    if not missing:
                        return
            searched = len(self.trees.open)
            key = self.unopened[-1] if self.unopened else list(self.card.archives)[-1]
            has_archive = key in self.archive_source.urls or self.archive_source.saved_as(key).exists()
            description = self._describe(missing)
            if not self.unopened or (self.gave_images - {None} and not has_archive):
                raise UserError(
                    f"{self.archive_source.name} is incomplete: {description} {self.archive_source.by_hand(key)}"
                )
            self._refuse_unused(
                [path for path in self.archive_source.brought if path not in self.gave_split | self.gave_images]
            )
            try:
                self._download(key)
            except Unavailable as error:
                raise UserError(
                    f"{description} {error}" if self.place or self.archive_source.brought else str(error)
                ) from None

    @cached_property
    def _wanted(self) -> dict[tuple[str, str], list[str]]:
        """The image paths in the metadata, grouped by their top folder (images or _images) and first component."""
        wanted = defaultdict(list)
        for row in self.rows:
            for form in standard.image_forms(row):
                top, _, path = form.partition("/")
                for spelling in dict.fromkeys([path, portable_path(path)]):
                    wanted[top, spelling.partition("/")[0]].append(spelling)
        return wanted

    def _take_images(self, tree: Tree) -> bool:
        """Adds the tree's images that the metadata names, from a folder of any name. Returns whether there were any."""
        own = [(self.root / top).resolve() for top in IMAGE_FOLDERS]
        found = [
            (entry, top)
            for folder in standard.folders_under(tree.folder)
            if folder.resolve() not in own
            for entry in sorted(folder.iterdir())
            for top in IMAGE_FOLDERS
            if any((folder / path).is_file() for path in self._wanted.get((top, entry.name), ()))
        ]
        found.sort(key=lambda item: item[0].parent.parent not in self.split_folders)  # the split's own images first
        for entry, top in found:
            self.gave_images.add(tree.brought)
            forms = [entry.name]
            if self.card.rename == "underscores" and entry.is_dir():  # as the released scripts do
                forms = [re.sub("[ _]", mark, entry.name) for mark in "_ "]
            places = [self.root / top / form for form in forms]
            self.merger.add(entry, next((place for place in places if place.exists()), places[0]))
        return bool(found)

    def _copy_by_pair(self) -> None:
        """Copies the images into a folder for each pair, as the released scripts do, so that they can use it too."""
        if self.card.rename != "by-pair":
            return
        finder = standard.ImageFinder(self.root)
        for row in self.rows:
            source = self.root / (finder.find(row) or finder.expected(row))
            copy = self.root / "images" / tidy_path(row["image"])
            inside = all(path.resolve().is_relative_to(self.root.resolve()) for path in (source, copy))
            if inside and source.is_file() and not _has_content(copy):
                self.merger.copy(source, copy)


def _photos(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
