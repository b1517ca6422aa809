"""Implements `czsl-bench export`, which writes a run's scores as a score file."""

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


def export_scores(trained: TrainedRun, split_name: str, output: Path, show: BankProgress) -> None:
    """Writes the run's scores on val or test to `output`."""
    output.parent.mkdir(parents=True, exist_ok=True)
    # An open world's matrix may not fit in memory.
    with trained.evaluator(show) as evaluator, tempfile.TemporaryFile(dir=output.parent) as scratch:

        def allocate(images: int, pairs: int) -> np.ndarray:
            require_disk(output.parent, 2 * 4 * images * pairs, "Writing the scores", "Choose another --output.")
            return np.memmap(scratch, np.float32, "w+", shape=(images, pairs))

        scores_of(trained, evaluator, split_name, allocate).save(output)


def scores_of(
    trained: TrainedRun, evaluator: Evaluator, split_name: str, allocate: Callable[[int, int], np.ndarray]
) -> ScoreFile:
    """Returns the run's scores on val or test. `allocate(images, pairs)` returns the empty matrix to fill."""
    dataset = evaluator.experiment.dataset
    split = dataset.split
    world = trained.record.settings.protocol.world
    rows = split.rows(split_name)
    codes = np.concatenate([split.seen, split.unseen(world, split_name)])
    # One published split has true pairs that are not candidates. They get a column with a very low score.
    non_candidates = np.setdiff1d(split.labels[rows], codes)
    scores = allocate(len(rows), len(codes) + len(non_candidates))
    _fill(scores[:, : len(codes)], trained, evaluator, split_name, codes)
    if len(non_candidates):
        scores[:, len(codes) :] = never_first(scores[:, : len(codes)])
        codes = np.concatenate([codes, non_candidates])
    order = np.argsort(codes)

    def columns_of(wanted: np.ndarray) -> np.ndarray:
        return order[np.searchsorted(codes, wanted, sorter=order)]

    also = None
    if dataset.has_other_pairs:
        also = np.zeros(scores.shape, dtype=bool)
        if (others := dataset.other_pairs(split_name)) is not None:
            has_column = np.isin(others, codes)
            also[np.nonzero(has_column)[0], columns_of(others[has_column])] = True
    seen = np.arange(len(codes)) < len(split.seen)
    names = split.images[rows].astype(str)
    return ScoreFile(scores, np.array(split.names(codes)), seen, columns_of(split.labels[rows]), names, also, world)


def _fill(scores: np.ndarray, trained: TrainedRun, evaluator: Evaluator, split_name: str, codes: np.ndarray) -> None:
    """Fills in the scores as the run computed them. `codes` are the seen pairs, followed by the unseen ones."""
    split = evaluator.experiment.dataset.split
    option = trained.record.option
    if evaluator.model.needs.adapts:
        order = adapted_order(evaluator, split_name).numpy()
        done = 0
        pairs = torch.tensor(split.decode(codes), device=evaluator.rank.device)
        for batch in adapted_scores(evaluator, trained.weights, split_name, codes):
            batch = batch if option is None else evaluator.model.method.apply_option(batch, pairs, option)
            scores[order[done : done + len(batch)]] = batch.cpu().numpy()
            done += len(batch)
        return
    method = evaluator.model.method
    seen = len(split.seen)
    blockwise.start(evaluator.model)
    # The groups and blocks are those that the run used, so that the rounding is the same.
    for group in blockwise.embed_in_groups(evaluator.model, evaluator.reader(split_name), torch.arange(len(scores))):
        for side in (slice(seen), slice(seen, None)):
            candidates = torch.tensor(split.decode(codes[side]))
            for block in blockwise.score_blocks(method, group.embeddings, candidates, group.pair_cache):
                values = blockwise.under_option(method, block, option).cpu().numpy()
                scores[group.rows, side][block.rows, block.columns] = values
