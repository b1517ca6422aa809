"""`export`: a run's scores, as a score file."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from czsl_bench.evaluation.scorefile import ScoreFile
from czsl_bench.files import require_disk
from czsl_bench.inference.restore import TrainedRun
from czsl_bench.sweeps.banking import BankProgress
from czsl_bench.sweeps.workspace import Workspace
from czsl_bench.training import scoring
from czsl_bench.training.loader import open_reader


def export_scores(trained: TrainedRun, part: str, output: Path, workspace: Workspace, show: BankProgress) -> None:
    with trained.evaluator(workspace, show) as evaluator:
        split, method = evaluator.experiment.dataset.split, evaluator.model.method
        rows, unseen = split.rows(part), split.unseen(trained.record.settings.protocol.world, part)
        codes = np.concatenate([split.seen, unseen])
        require_disk(output.parent, 2 * 4 * len(rows) * len(codes), "Writing the scores", "Choose another --output.")
        reader = open_reader(evaluator.experiment, part, evaluator.rank.device, evaluator.pool)
        scoring.start(evaluator.model)
        images = scoring.embed_images(evaluator.model, reader, torch.arange(len(rows)))
        with tempfile.TemporaryFile(dir=output.parent) as scratch:  # an open world's matrix may not fit in memory
            scores = np.memmap(scratch, np.float32, "w+", shape=(len(rows), len(codes)))
            # In the blocks that the run used, so that the rounding is the same.
            for columns, side in ((scores[:, : len(split.seen)], split.seen), (scores[:, len(split.seen) :], unseen)):
                for block in scoring.score_blocks(method, images, torch.tensor(split.decode(side))):
                    columns[block.rows, block.columns] = scoring.under_option(
                        method, block, trained.record.option
                    ).cpu()
            order = np.argsort(codes)
            labels = order[np.searchsorted(codes, split.labels[rows], sorter=order)]
            seen, names = np.arange(len(codes)) < len(split.seen), split.images[rows].astype(str)
            ScoreFile(scores, np.array(split.names(codes)), seen, labels, names).save(output)
