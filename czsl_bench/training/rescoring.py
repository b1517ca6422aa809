"""Scores a trained seed's model in the other world, and writes the results as a record of their own."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

from czsl_bench.experiments.job import Job
from czsl_bench.model import checkpoints
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run, reads_of
from czsl_bench.records.results import write_result
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.scoring.adapting import final_figures
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.training.seed import environment_info


def rescore_seed(job: Job, resources: TrialResources) -> None:
    """Runs on every rank of a trial. The caller holds the lock of the job's folder."""
    rescore_on_rank(job, Rank(resources))


@torch.no_grad()
def rescore_on_rank(job: Job, rank: Rank) -> None:
    assert job.parent is not None
    started, trained = time.perf_counter(), read_run(Record, job.parent.result)
    experiment = job.experiment.with_savings(job.savings)
    weights, vocabulary = checkpoints.load_model(job.parent.model)
    with ThreadPoolExecutor(rank.resources.threads) as pool:
        evaluator = Evaluator(experiment, experiment.model_spec.restored(job.seed, rank.device, weights), rank, pool)
        summaries, chosen = final_figures(evaluator)
    if rank.index == 0:
        checkpoints.save_model(job.folder.model, weights, vocabulary)
        digest = checkpoints.weights_digest(weights)
        header = experiment.header(job.seed).marked(backbone_trained=trained.marks.backbone_trained)
        write_result(
            job.folder,
            header.inheriting(trained.marks),
            summaries,
            (vocabulary.attrs, vocabulary.objs),
            split=experiment.dataset.split,
            epoch=trained.epoch,
            **chosen,
            stream=trained.stream,
            weights=digest,
            parent_weights=digest,
            probe=job.probe,
            reads=reads_of(trained, job.parent.path),
            **environment_info(rank, {"total": time.perf_counter() - started}),
        )
