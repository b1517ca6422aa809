"""The folders in which a fetch looks for a dataset's files."""

import itertools
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from czsl_bench.data.fetching import archives
from czsl_bench.data.fetching.archive_source import ArchiveSource
from czsl_bench.data.standard import folders_under
from czsl_bench.errors import UserError

_DEEPEST_NESTING = 3  # of archives in archives
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tree:
    """A folder to search, such as an unpacked archive."""

    folder: Path
    brought: Path | None  # the --from path that it came from
    nesting: int = 0


class Trees:
    """The folders to search. A nested archive is unpacked only after all open folders have been searched."""

    def __init__(self, archive_source: ArchiveSource) -> None:
        self.archive_source = archive_source
        self.open: list[Tree] = []
        self._packed: list[tuple[Path, Tree]] = []
        self._known = {path.resolve() for path in archive_source.brought}

    def add(self, tree: Tree) -> None:
        """Adds a folder, and queues the archives inside it."""
        self.open.append(tree)
        if tree.nesting < _DEEPEST_NESTING:
            found = [
                path
                for folder in folders_under(tree.folder)
                for path in sorted(folder.iterdir())
                if path.name.lower().endswith(archives.SUFFIXES) and not path.name.startswith(".") and path.is_file()
            ]
            self._packed += [(path, tree) for path in found if path not in self._known]
            self._known.update(found)
            self._packed.sort(key=lambda item: not self._is_likely(item[0].name.lower()))

    def _is_likely(self, file: str) -> bool:
        """Returns whether an archive's name suggests this dataset. A downloads folder may hold many others."""
        published = [archive.file.lower() for archive in self.archive_source.card.archives.values()]
        return file in published or self.archive_source.name.split("-")[0] in file or "images" in file

    def __iter__(self) -> Iterator[Tree]:
        for index in itertools.count():
            while index == len(self.open) and self._packed:
                self._unpack(*self._packed.pop(0))
            if index == len(self.open):
                return
            yield self.open[index]

    def _unpack(self, archive: Path, parent: Tree) -> None:
        folder = self.archive_source.scratch()
        try:
            archives.unpack(archive, folder)
        except UserError as error:
            shutil.rmtree(folder)
            cause = f"{archive.name} {error}." if isinstance(error, archives.BadFile) else error
            log.warning(f"{cause} It is left out.")
        else:
            self.add(Tree(folder, parent.brought, parent.nesting + 1))
