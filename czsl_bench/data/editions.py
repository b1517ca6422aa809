"""Recognises another edition of a published archive's images, which must not be mixed with the right one."""

from pathlib import Path

from czsl_bench.config.cards import DatasetCard
from czsl_bench.data.standard import IMAGE_FOLDERS


def wrong_edition(root: Path, card: DatasetCard) -> str | None:
    """Returns a message if the dataset folder `root` holds images of an edition that the split was not made for."""
    for archive in card.archives.values():
        for edition, pattern in archive.other_editions.items():
            found = sorted(path.relative_to(root / top) for top in IMAGE_FOLDERS for path in (root / top).glob(pattern))
            if found:
                return (
                    f"The other images are from {edition}, which has the folder {found[0].as_posix()}. That edition "
                    f"has other pixels and other folder names. Use {archive.file} ({archive.url}) in its place."
                )
    return None
