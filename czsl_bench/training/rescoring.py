"""Writes a trained seed's figures in the other world, as a record of its own."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

from czsl_bench.experiments.spec import Experiment
from czsl_bench.model import checkpoints
from czsl_bench.records.formats import Record, Run
from czsl_bench.records.io import read_run, reads_of
from czsl_bench.records.results import write_result
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.scoring.adapting import final_figures
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.training.seed import environment_info


def rescore_seed(
    experiment: Experiment, seed: int, source: SeedFolder, target: SeedFolder, resources: TrialResources
) -> None:
    """Runs on every rank of a trial. `experiment` is of the other world, and the caller holds the target's lock."""
    rank, weights = Rank(resources), checkpoints.load_model(source.model)[0]
    with ThreadPoolExecutor(resources.threads) as pool, torch.no_grad():
        evaluator = Evaluator(experiment, experiment.model_spec.restored(seed, rank.device, weights), rank, pool)
        write_rescored(evaluator, experiment.header(seed), source, target)


def write_rescored(evaluator: Evaluator, run: Run, source: SeedFolder, target: SeedFolder) -> None:
    started, trained = time.perf_counter(), read_run(Record, source.result)
    summaries, chosen = final_figures(evaluator)
    if evaluator.rank.index == 0:
        weights, vocabulary = checkpoints.load_model(source.model)
        checkpoints.save_model(target.model, weights, vocabulary)
        write_result(
            target,
            run.marked(backbone_trained=trained.marks.backbone_trained, weighted=trained.marks.weighted),
            summaries,
            (vocabulary.attrs, vocabulary.objs),
            split=evaluator.experiment.dataset.split,
            epoch=trained.epoch,
            **chosen,
            stream=trained.stream,
            reads=reads_of(trained, source.path),
            **environment_info(evaluator.rank, {"total": time.perf_counter() - started}),
        )
