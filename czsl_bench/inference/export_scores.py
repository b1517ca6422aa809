"""`export`: a run's scores, as a score file."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from czsl_bench.evaluation.scorefile import ScoreFile, never_first
from czsl_bench.files import require_disk
from czsl_bench.inference.restore import TrainedRun
from czsl_bench.scoring import blockwise
from czsl_bench.scoring.adapting import adapted_order, adapted_scores
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.sweeps.banking import BankProgress


def export_scores(trained: TrainedRun, part: str, output: Path, show: BankProgress) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    # An open world's matrix may not fit in memory.
    with trained.evaluator(show) as evaluator, tempfile.TemporaryFile(dir=output.parent) as scratch:

        def room(images: int, pairs: int) -> np.ndarray:
            require_disk(output.parent, 2 * 4 * images * pairs, "Writing the scores", "Choose another --output.")
            return np.memmap(scratch, np.float32, "w+", shape=(images, pairs))

        scores_of(trained, evaluator, part, room).save(output)


def scores_of(
    trained: TrainedRun, evaluator: Evaluator, part: str, room: Callable[[int, int], np.ndarray]
) -> ScoreFile:
    """`room` makes the matrix."""
    split = evaluator.experiment.dataset.split
    rows, codes = (
        split.rows(part),
        np.concatenate([split.seen, split.unseen(trained.record.settings.protocol.world, part)]),
    )
    strays = np.setdiff1d(split.labels[rows], codes)  # true pairs that are no candidates, as one published split has
    scores = room(len(rows), len(codes) + len(strays))
    _fill(scores[:, : len(codes)], trained, evaluator, part, codes)
    if len(strays):
        scores[:, len(codes) :], codes = never_first(scores[:, : len(codes)]), np.concatenate([codes, strays])
    order, also = np.argsort(codes), None

    def columns_of(some: np.ndarray) -> np.ndarray:
        return order[np.searchsorted(codes, some, sorter=order)]

    if (dataset := evaluator.experiment.dataset).has_other_pairs:
        also = np.zeros(scores.shape, dtype=bool)
        if (others := dataset.other_pairs(part)) is not None:
            also[np.nonzero(known := np.isin(others, codes))[0], columns_of(others[known])] = True
    seen, names = np.arange(len(codes)) < len(split.seen), split.images[rows].astype(str)
    world = trained.record.settings.protocol.world
    return ScoreFile(scores, np.array(split.names(codes)), seen, columns_of(split.labels[rows]), names, also, world)


def _fill(scores: np.ndarray, trained: TrainedRun, evaluator: Evaluator, part: str, codes: np.ndarray) -> None:
    """As the run scored them. `codes` are the seen pairs, and then the unseen ones."""
    split, option = evaluator.experiment.dataset.split, trained.record.option
    if evaluator.model.needs.adapts:
        order, done = adapted_order(evaluator, part).numpy(), 0
        pairs = torch.tensor(split.decode(codes), device=evaluator.rank.device)
        for some in adapted_scores(evaluator, trained.weights, part, codes):
            some = some if option is None else evaluator.model.method.apply_option(some, pairs, option)
            scores[order[done : (done := done + len(some))]] = some.cpu().numpy()
        return
    method, seen = evaluator.model.method, len(split.seen)
    blockwise.start(evaluator.model)
    # The groups and blocks are those that the run used, so that the rounding is the same.
    for group in blockwise.embed_in_groups(evaluator.model, evaluator.reader(part), torch.arange(len(scores))):
        for side in (slice(seen), slice(seen, None)):
            candidates = torch.tensor(split.decode(codes[side]))
            for block in blockwise.score_blocks(method, group.embeddings, candidates, group.pair_cache):
                values = blockwise.under_option(method, block, option).cpu().numpy()
                scores[group.rows, side][block.rows, block.columns] = values
