"""Finds images with equal pixels, whatever their files' names, formats and tags."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from czsl_bench.data.dataset import Dataset
from czsl_bench.data.images import pixel_key
from czsl_bench.errors import UserError, pluralize
from czsl_bench.files import write_atomically
from czsl_bench.system import usable_cores

_MIN_IMAGES_FOR_A_MESSAGE = 10_000
log = logging.getLogger(__name__)


def pixel_keys(paths: Sequence[Path]) -> list[int | UserError]:
    """Returns each image's pixel key, or the error if the image cannot be read."""

    def key(path: Path) -> int | UserError:
        try:
            return pixel_key(path)
        except UserError as error:
            return error

    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(key, paths))


def decoded_keys(dataset: Dataset) -> np.ndarray:
    """Returns each image's pixel key. Raises UserError if any image cannot be read."""
    keys = pixel_keys([dataset.split.folder / image for image in dataset.split.images])
    if faults := sorted({str(key) for key in keys if isinstance(key, UserError)}):
        shown = "\n".join(f"- {text}" for text in faults[:50])
        raise UserError(
            f"The dataset {dataset.name} is refused: {pluralize(len(faults), 'image')} cannot be used.\n{shown}"
        )
    return np.array(keys, dtype=np.int64)


def shared_with_train(dataset: Dataset, cache: Path) -> int:
    """Returns how many val and test images have the same pixels as a training image. The number is cached."""
    kept = cache / "shared-images" / dataset.fingerprint
    with suppress(OSError, ValueError):
        return int(kept.read_text())
    if len(dataset.keys) >= _MIN_IMAGES_FOR_A_MESSAGE:
        log.info(f"Looking for training images in val and test of {dataset.name}. This is done once.")
    keys = decoded_keys(dataset)
    train = dataset.split.rows("train")
    shared = int(np.isin(np.delete(keys, train), keys[train]).sum())
    with suppress(OSError):  # a cache may be read-only
        write_atomically(kept, str(shared))
    return shared
