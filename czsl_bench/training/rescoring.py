"""Writes a trained seed's figures in the other world, as a record of its own."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from czsl_bench.errors import UserError
from czsl_bench.records.formats import Record, Run
from czsl_bench.records.io import read_run, reads_of
from czsl_bench.records.layout import SeedFolder
from czsl_bench.records.results import write_result
from czsl_bench.training import checkpoints
from czsl_bench.training.evaluator import Evaluator
from czsl_bench.training.experiment import Experiment
from czsl_bench.training.model import Model, ModelSpec
from czsl_bench.training.rank import Rank, TrialResources
from czsl_bench.training.seed import environment_info


def with_weights(spec: ModelSpec, seed: int, device: torch.device, weights: Mapping[str, Tensor]) -> Model:
    model = spec.build(seed, device)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The weights of {spec.plugin.name} do not fit it as it is now built: {error}\n"
            "What depends on the world must be a buffer with persistent=False."
        ) from None
    with torch.no_grad():
        model.eval().method.options()
    return model


def rescore_seed(
    experiment: Experiment, seed: int, source: SeedFolder, target: SeedFolder, resources: TrialResources
) -> None:
    """Runs on every rank of a trial. `experiment` is of the other world, and the caller holds the target's lock."""
    rank, weights = Rank(resources), checkpoints.load_model(source.model)[0]
    with ThreadPoolExecutor(resources.threads) as pool, torch.no_grad():
        model = with_weights(experiment.model_spec, seed, rank.device, weights)
        write_rescored(Evaluator(experiment, model, rank, pool), experiment.header(seed), source, target)


def write_rescored(evaluator: Evaluator, run: Run, source: SeedFolder, target: SeedFolder) -> None:
    started, trained = time.perf_counter(), read_run(Record, source.result)
    option, summaries = evaluator.evaluate_final()
    if evaluator.rank.index == 0:
        weights, vocabulary = checkpoints.load_model(source.model)
        checkpoints.save_model(target.model, weights, vocabulary)
        write_result(
            target,
            run.marked(backbone_trained=trained.marks.backbone_trained),
            summaries,
            (vocabulary.attrs, vocabulary.objs),
            epoch=trained.epoch,
            option=option,
            stream=trained.stream,
            reads=reads_of(trained, source.path),
            **environment_info(evaluator.rank, {"total": time.perf_counter() - started}),
        )
