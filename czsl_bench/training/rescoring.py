"""Scores a trained seed's model in the other world (open or closed), and writes the results as a separate record."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

from czsl_bench.experiments.job import Job
from czsl_bench.model import checkpoints
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run, reads_of
from czsl_bench.records.result_writer import write_result
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.scoring.adapting import final_summaries
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.training.seed import environment_info


def rescore_seed(job: Job, resources: TrialResources) -> None:
    """Rescores a seed. Call it on every rank, while holding the lock of the job's folder."""
    rescore_on_rank(job, Rank(resources))


@torch.no_grad()
def rescore_on_rank(job: Job, rank: Rank) -> None:
    """Scores the parent's saved model on val and test. The first rank then writes the model and the record."""
    assert job.parent is not None
    started = time.perf_counter()
    trained = read_run(Record, job.parent.result)
    experiment = job.experiment.with_memory_savings(job.savings)
    weights, vocabulary = checkpoints.load_model(job.parent.model)
    with ThreadPoolExecutor(rank.resources.threads) as pool:
        evaluator = Evaluator(experiment, experiment.model_spec.restored(job.seed, rank.device, weights), rank, pool)
        summaries, chosen = final_summaries(evaluator)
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
