"""A trained model in the caller's own process, as `czsl_bench.load` returns it."""

import os
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from czsl_bench.api import Method
from czsl_bench.data.split import SPLITS
from czsl_bench.errors import UserError, format_size
from czsl_bench.evaluation.scorefile import ScoreFile
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.features.stores import InputReader
from czsl_bench.inference.export_scores import scores_of
from czsl_bench.inference.predict import image_files, predict, reader_of
from czsl_bench.inference.restore import RestoreOptions, TrainedRun
from czsl_bench.launch.isolation.global_state import restoring_globals
from czsl_bench.records.formats import Record
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import Rank
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.system import usable_cores, usable_memory

Images = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Embedded(NamedTuple):
    """The embeddings of N images, as `LoadedRun.embed` returns them.

    Attributes:
        vectors: The [N, width] embeddings.
        images: The N file names.
        attr: The name of each image's attribute, or None for images from outside the dataset.
        obj: The name of each image's object, or None for images from outside the dataset.
        seen: Whether each image's pair is a training pair, or None for images from outside the dataset.
    """

    vectors: np.ndarray
    images: np.ndarray
    attr: np.ndarray | None = None
    obj: np.ndarray | None = None
    seen: np.ndarray | None = None


class LoadedRun:
    """The trained model of one seed. Its methods leave your torch settings and random generators unchanged.

    Attributes:
        attrs: The names of the attributes, in the order of the method's indices.
        objs: The names of the objects, in the order of the method's indices.
    """

    def __init__(self, folder: SeedFolder, record: Record, options: RestoreOptions, workspace: Workspace) -> None:
        with _leaving_the_caller_alone():
            self._trained = TrainedRun(folder, record, options, workspace)
        with self._prepared() as rank:
            self._model = self._trained.model(rank.device)
        self.attrs = self._model.method.task.attrs
        self.objs = self._model.method.task.objs

    def __repr__(self) -> str:
        record = self._trained.record
        return f"<{record.method} on {record.dataset}, experiment {record.identity()}, seed {record.seed}>"

    @property
    def method(self) -> Method:
        """The trained method, in eval mode. It is on a GPU if there is one."""
        return self._model.method

    def embed(self, images: Images) -> Embedded:
        """Embeds the centre view of each image.

        Args:
            images: "train", "val" or "test" for a split of the dataset, or one or more image files and folders.

        Returns:
            An `Embedded`. Its vectors are the first tensor that the method's `embed_images` returns, flattened.
        """
        if not (isinstance(images, str) and images in SPLITS):
            files = _files(images)
            with self._prepared() as rank, reader_of(self._trained, files, rank.device) as reader:
                return Embedded(self._vectors(reader, len(files)), np.array(list(map(str, files))))
        with self._evaluator() as evaluator:
            split = evaluator.experiment.dataset.split
            labels = split.labels[split.rows(images)]
            names = split.images[split.rows(images)]
            attr, obj = np.array(split.names(labels)).T
            vectors = self._vectors(evaluator.reader(images), len(labels))
            return Embedded(vectors, names.astype(str), attr, obj, np.isin(labels, split.seen))

    def scores(self, split: str) -> ScoreFile:
        """Scores each image of a split against each candidate pair, as the run did.

        Args:
            split: "val" or "test".

        Returns:
            The arrays of a score file: `scores`, `pairs`, `seen`, `labels`, `images` and `also`. Its `figures()`
            returns the metrics.

        Raises:
            UserError: If the scores do not fit in memory. `czsl-bench export` can then write them to a file.
        """
        if split not in SPLITS[1:]:
            raise UserError(f"scores takes 'val' or 'test', not {split!r}.")
        with self._evaluator() as evaluator:
            return scores_of(self._trained, evaluator, split, _allocate_in_memory)

    def predict(self, images: Images, top: int = 3, bias: float | None = None) -> pd.DataFrame:
        """Predicts the most likely pairs for new images, among the pairs of the run's world.

        Args:
            images: One or more image files and folders.
            top: The number of pairs to return for each image.
            bias: The calibration bias, which is added to the scores of unseen pairs. The default is the bias with the
                best harmonic mean on val.

        Returns:
            A DataFrame with `top` rows for each image, and the columns `image`, `rank`, `attr`, `obj`, `seen` and
            `score`.
        """
        files = _files(images)
        with self._prepared():
            found = predict(self._trained, self._model, files, top, bias)
        return pd.DataFrame(
            {"image": str(file), "rank": place, **pair._asdict()}
            for file, pairs in zip(files, found, strict=True)
            for place, pair in enumerate(pairs, 1)
        )

    def _vectors(self, reader: InputReader, count: int) -> np.ndarray:
        blockwise.start(self._model)
        first = blockwise.embed_images(self._model, reader, torch.arange(count), first_only=True)
        return np.asarray(first.reshape(count, -1).float().cpu())

    @contextmanager
    def _prepared(self) -> Iterator[Rank]:
        with _leaving_the_caller_alone(), self._trained.prepared() as rank:
            yield rank

    @contextmanager
    def _evaluator(self) -> Iterator[Evaluator]:
        with self._prepared() as rank, ThreadPoolExecutor(usable_cores()) as pool:
            yield Evaluator(self._trained.experiment(lambda *_: None), self._model, rank, pool)


@contextmanager
def _leaving_the_caller_alone() -> Iterator[None]:
    """Uses torch's default dtype and device inside, and restores torch's settings and the global generators after."""
    python = random.getstate()
    numpy = np.random.get_state()
    gpus = range(torch.cuda.device_count())
    try:
        with restoring_globals(), torch.random.fork_rng(devices=gpus if torch.cuda.is_initialized() else ()):
            torch.set_default_dtype(torch.float32)
            with torch.device("cpu") if torch.get_default_device().type != "cpu" else nullcontext():
                yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _files(images: Images) -> list[Path]:
    paths = [Path(each).expanduser() for each in ([images] if isinstance(images, str | os.PathLike) else images)]
    if absent := next((path for path in paths if not path.exists()), None):
        raise UserError(f"There is no file or folder {absent}. A split is 'train', 'val' or 'test'.")
    if not (files := list(image_files(paths))):
        raise UserError("No image was given.")
    return files


def _allocate_in_memory(images: int, pairs: int) -> np.ndarray:
    if (needed := 4 * images * pairs) > usable_memory():
        raise UserError(
            f"These scores take {format_size(needed)}, more than is free. `czsl-bench export` writes them to a file."
        )
    return np.empty((images, pairs), np.float32)
