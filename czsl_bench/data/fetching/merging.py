"""Adds files to a folder without losing any that are already there."""

import os
import shutil
from pathlib import Path

from czsl_bench.files import require_disk


class Merger:
    """Adds files atomically, and can undo its changes. Files under `staging` are moved, and the user's are copied."""

    def __init__(self, staging: Path) -> None:
        self.staging = staging
        self.added: list[Path] = []
        self.replaced: dict[Path, bytes] = {}
        self.kept: list[Path] = []  # files that were there with other content

    def add(self, source: Path, target: Path) -> None:
        """Adds a file, or the files of a folder. An existing file with other content is kept."""
        if source.is_dir():
            files = [Path(folder, name) for folder, _, names in os.walk(source, followlinks=True) for name in names]
            moves = [(file, target / file.relative_to(source)) for file in files]
        else:
            moves = [(source, target)]
        moves = [(file, copy) for file, copy in moves if self._is_wanted(file, copy)]
        is_staged = source.is_relative_to(self.staging)
        if moves and not is_staged:
            self._make_folder(target.parent)
            fix = "Free some space, or give a whole dataset's folder to --dataset as it is."
            require_disk(target.parent, sum(file.stat().st_size for file, _ in moves), f"Copying {source}", fix)
        for file, copy in moves:
            self._put(file, copy, move=is_staged)

    def copy(self, source: Path, target: Path) -> None:
        """Copies one file, replacing any that is at `target`."""
        self._put(source, target, move=False)

    def write(self, target: Path, text: str) -> None:
        """Writes one text file, replacing any that is at `target`."""
        (self.staging / "text").write_bytes(text.encode())
        self._put(self.staging / "text", target, move=True)

    def remove(self, target: Path) -> None:
        self.replaced.setdefault(target, target.read_bytes())
        target.unlink()

    def undo(self) -> None:
        """Restores the replaced and removed files, and deletes the added ones."""
        for path, content in self.replaced.items():
            path.write_bytes(content)
        for path in reversed(self.added):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _is_wanted(self, source: Path, target: Path) -> bool:
        """Returns whether `target` is missing, or is a truncated copy such as an interrupted unpacking leaves."""
        if not target.exists():
            return True
        old, new = target.read_bytes(), source.read_bytes()
        if not new.startswith(old):
            self.kept.append(target)
        return new != old and new.startswith(old)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir()
            self.added.append(folder)

    def _put(self, source: Path, target: Path, move: bool) -> None:
        self._make_folder(target.parent)
        scratch = target.with_name(".fetch.partial")
        if target.exists():
            self.replaced.setdefault(target, target.read_bytes())
        else:
            self.added.append(target)
        try:
            (shutil.move if move else shutil.copyfile)(source, scratch)
            scratch.replace(target)
        except BaseException:
            scratch.unlink(missing_ok=True)
            raise
