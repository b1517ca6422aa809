"""Predicts a trained run's top pairs for new images."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from czsl_bench.data.dataset import ImageSet
from czsl_bench.data.images import images_in
from czsl_bench.features.stores import InputReader, PixelStore
from czsl_bench.features.viewing import Viewing
from czsl_bench.inference.restore import TrainedRun
from czsl_bench.layers import image_id
from czsl_bench.model.module import Model
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.pair_cache import PairCache
from czsl_bench.system import usable_cores


class Prediction(NamedTuple):
    """One of an image's top pairs. The score of an unseen pair includes the calibration bias."""

    attr: str
    obj: str
    seen: bool
    score: float


def image_files(paths: Sequence[Path]) -> Iterator[Path]:
    """Yields the given files, and the images in the given folders."""
    for path in paths:
        yield from images_in(path) if path.is_dir() else [path]


@contextmanager
def reader_of(trained: TrainedRun, files: list[Path], device: torch.device) -> Iterator[InputReader]:
    """Opens a reader that computes the method's inputs for the centre view of these files."""
    spec = trained.model_spec
    keys = np.array([image_id(file) for file in files])
    viewing = Viewing.of(spec.settings.updated({"protocol.views": 0}).protocol)
    with ThreadPoolExecutor(usable_cores()) as pool:
        store = PixelStore(ImageSet("new images", files, keys), viewing, trained.frozen_backbone(device), device, pool)
        yield InputReader(store, spec.stored_inputs, keys, device)


def predict(
    trained: TrainedRun, model: Model, files: list[Path], top: int, bias: float | None
) -> list[list[Prediction]]:
    """Returns each file's top pairs among the pairs of the run's world. Call this inside `trained.prepared`."""
    blockwise.start(model)
    unseen = trained.model_spec.vocabulary.unseen_in(trained.record.settings.protocol.world)
    with reader_of(trained, files, model.method.seen.device) as reader:
        found = []
        for group in blockwise.embed_in_groups(model, reader, torch.arange(len(files))):
            found += top_pairs(trained, model, group.embeddings, unseen, top, bias, group.pair_cache)
        return found


def top_pairs(
    trained: TrainedRun,
    model: Model,
    embedded: blockwise.Embeddings,
    unseen: np.ndarray,
    top: int,
    bias: float | None,
    pair_cache: PairCache | None = None,
) -> list[list[Prediction]]:
    """Returns each image's top pairs among the seen pairs and `unseen`. The default bias is the best one on val."""
    record = trained.record
    vocabulary = trained.model_spec.vocabulary
    candidates = torch.tensor(np.concatenate([vocabulary.seen, unseen]))
    if bias is None:
        bias = record.details.bias
    top = min(top, len(candidates))
    seen_count = len(vocabulary.seen)
    best = torch.full((len(tree_leaves(embedded)[0]), top), -torch.inf, dtype=torch.float64)
    where = torch.zeros_like(best, dtype=torch.long)
    for block in blockwise.score_blocks(model.method, embedded, candidates, pair_cache):
        columns = torch.arange(block.columns.start, block.columns.stop)
        scores = blockwise.under_option(model.method, block, record.option).cpu().double()
        scores[:, columns >= seen_count] += bias
        best[block.rows], kept = torch.cat([best[block.rows], scores], dim=1).topk(top, dim=1)
        where[block.rows] = torch.cat([where[block.rows], columns.expand(len(scores), -1)], dim=1).gather(1, kept)
    return [
        [
            Prediction(vocabulary.attrs[attr], vocabulary.objs[obj], column < seen_count, score)
            for (attr, obj), column, score in zip(candidates[row].tolist(), row.tolist(), scores.tolist(), strict=True)
        ]
        for row, scores in zip(where, best, strict=True)
    ]
