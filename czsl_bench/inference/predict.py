"""A trained run's top pairs for new images."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from czsl_bench.data.dataset import ImageSet
from czsl_bench.data.images import images_in
from czsl_bench.features.stores import InputReader, PixelStore
from czsl_bench.features.viewing import Viewing
from czsl_bench.inference.restore import TrainedRun
from czsl_bench.layers import image_id
from czsl_bench.system import usable_cores
from czsl_bench.training import scoring


class Prediction(NamedTuple):
    attr: str
    obj: str
    seen: bool
    score: float


def image_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        yield from images_in(path) if path.is_dir() else [path]


def predict(trained: TrainedRun, files: list[Path], top: int, bias: float | None) -> list[list[Prediction]]:
    """Among the run's own world's pairs. Without a bias, the one that balanced seen and unseen on val is used."""
    with trained.prepared() as rank:
        return _top_pairs(trained, files, top, bias, rank.device)


def _top_pairs(
    trained: TrainedRun, files: list[Path], top: int, bias: float | None, device: torch.device
) -> list[list[Prediction]]:
    record, vocabulary, model = trained.record, trained.model_spec.vocabulary, trained.model(device)
    protocol, bias = trained.model_spec.settings.protocol, record.details.bias if bias is None else bias
    with ThreadPoolExecutor(usable_cores()) as pool:
        images = ImageSet("new images", files, np.array([image_id(file) for file in files]))
        store = PixelStore(
            images, Viewing.of(protocol.model_copy(update={"views": 0})), trained.frozen_backbone(device), device, pool
        )
        reader = InputReader(store, trained.model_spec.stored_inputs, images.keys, device)
        scoring.start(model)
        embedded = scoring.embed_images(model, reader, torch.arange(len(files)))

    candidates = torch.tensor(np.concatenate([vocabulary.seen, vocabulary.unseen_in(protocol.world)]))
    top, seen_count = min(top, len(candidates)), len(vocabulary.seen)
    best = torch.full((len(files), top), -torch.inf, dtype=torch.float64)
    where = torch.zeros_like(best, dtype=torch.long)
    for block in scoring.score_blocks(model.method, embedded, candidates):
        columns = torch.arange(block.columns.start, block.columns.stop)
        scores = scoring.under_option(model.method, block, record.option).cpu().double()
        scores[:, columns >= seen_count] += bias
        best[block.rows], samples = torch.cat([best[block.rows], scores], dim=1).topk(top, dim=1)
        where[block.rows] = torch.cat([where[block.rows], columns.expand(len(scores), -1)], dim=1).gather(1, samples)
    return [
        [
            Prediction(vocabulary.attrs[attr], vocabulary.objs[obj], column < seen_count, score)
            for (attr, obj), column, score in zip(candidates[row].tolist(), row.tolist(), scores.tolist(), strict=True)
        ]
        for row, scores in zip(where, best, strict=True)
    ]
