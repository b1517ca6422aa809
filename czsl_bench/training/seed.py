"""Trains one seed, from the beginning or from its checkpoint, and writes its record."""

import functools
import logging
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from czsl_bench.errors import UserError, list_names
from czsl_bench.evaluation.metrics import metrics
from czsl_bench.evaluation.summary import Summary
from czsl_bench.experiments.job import Job
from czsl_bench.model import checkpoints
from czsl_bench.model.module import Model
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run
from czsl_bench.records.result_writer import write_result
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.scoring.adapting import final_summaries
from czsl_bench.scoring.inference_costs import inference_costs
from czsl_bench.scoring.rules import BrokenRule
from czsl_bench.system import peak_memory, reset_peak_memory
from czsl_bench.training.callbacks import CheckpointCallback, ProgressCallback
from czsl_bench.training.callbacks.trackers import tracking
from czsl_bench.training.resuming import resume, save_finished
from czsl_bench.training.trainer import Callback, Trainer
from czsl_bench.version import __version__

log = logging.getLogger(__name__)


def train_seed(job: Job, resources: TrialResources) -> None:
    """Trains a seed. Every rank calls this, and the caller must hold the seed's lock."""
    rank = Rank(resources, job.experiment.settings.train.precision)
    reset_peak_memory()  # this process may have trained before
    if rank.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(rank.device)
    train_on_rank(job, rank)


def train_on_rank(
    job: Job, rank: Rank, take_model: Callable[[], Model] | None = None, watchers: Sequence[Callback] = ()
) -> None:
    """Trains and evaluates a seed on one rank.

    Rank 0 then writes the record. `take_model` returns a model that is already built. The caller must keep no reference
    to that model, so that its memory can be freed. `watchers` are additional callbacks for rank 0.
    """
    started = time.perf_counter()
    experiment = job.experiment.with_memory_savings(job.savings)
    seed = job.seed
    folder = job.folder
    experiment.model_spec.require_side_files()
    parent = read_run(Record, job.parent.result) if job.parent else None
    trackers = job.trackers if rank.index == 0 else ()
    with (
        Trainer(experiment, seed, rank, take_model() if take_model else None, job.parent) as trainer,
        tracking(experiment, seed, folder.path, trackers) as tracker,
    ):
        trainer.history.probe = job.probe.model_dump() if job.probe else None
        if trainer.total_epochs and folder.checkpoint.exists():
            resume(trainer, folder.checkpoint)
        history = trainer.history
        if history.restarted and rank.index == 0:
            log.warning(f"{job.title} starts again from its first epoch, because {history.restarted}.")
        earlier_seconds = history.seconds["train"] + history.seconds["eval"]
        # After this gather, every rank has read the checkpoint, so rank 0 may replace it.
        if len(set(rank.gather(len(history.epochs)))) > 1:
            raise UserError(f"Not all nodes see {folder.checkpoint}. Put paths.runs on storage that they share.")
        every = experiment.settings.train.checkpoint_every
        callbacks = [CheckpointCallback(folder.checkpoint, every), ProgressCallback(folder.write_progress), tracker]
        with _keeping_weights(trainer, folder):
            trainer.fit([*callbacks, *watchers] if rank.index == 0 else [])
            evaluation_started = time.perf_counter()
            notes = _notes(trainer)
            val = _save_and_evaluate_val(trainer, folder)
            marks = {"backbone_trained": trainer.model.backbone_trained, "weighted": history.weighted}
            parameters = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
            del trainer.model  # a method with test-time adaptation is built again for each split
            summaries, chosen = final_summaries(trainer.evaluator, val)
        history.seconds["eval"] += time.perf_counter() - evaluation_started
        experiment.model_spec.require_side_files()
        for reads in rank.gather(experiment.model_spec.undeclared_reads()):
            history.reads |= reads
        if experiment.is_scored_as_built and any(not name.endswith(".py") for name in history.reads):
            marks["trained_elsewhere"] = True
        if trackers:
            tracker.log_chosen(metrics(summaries["val"]), history.best_epoch, trainer.total_epochs)
    if rank.index == 0:
        vocabulary = experiment.model_spec.vocabulary
        header = experiment.header(seed).marked(**marks)
        seconds = {**history.seconds, "total": earlier_seconds + time.perf_counter() - started}
        write_result(
            folder,
            header.inheriting(parent.marks) if parent else header,
            summaries,
            (vocabulary.attrs, vocabulary.objs),
            split=experiment.dataset.split,
            epoch=history.best_epoch,
            **chosen,
            val_curve=history.epochs,
            stream=history.stream,
            resumed=history.resumed,
            weights=checkpoints.weights_digest(checkpoints.load_model(folder.model)[0]),
            parent_weights=history.parent_weights,
            probe=job.probe,
            reads=dict(sorted(history.reads.items())),
            parameters=parameters,
            **environment_info(rank, seconds),
            # Measured last, so that the peak memory does not include it.
            inference=inference_costs(trainer.evaluator) if seed == 0 else {},
            notes=notes,
        )
        folder.checkpoint.unlink(missing_ok=True)


def _save_and_evaluate_val(trainer: Trainer, folder: SeedFolder) -> dict[float | None, Summary] | None:
    """Saves the model, and returns the val metrics of the saved weights.

    It returns None for a method without training, which has not changed and so need not be built again.
    """
    weights = trainer.best_weights if trainer.total_epochs else trainer.model.state_dict()
    if trainer.rank.index == 0:  # other nodes may not see the file, but they have the same weights
        checkpoints.save_model(folder.model, weights, trainer.experiment.model_spec.vocabulary)
        weights = checkpoints.load_model(folder.model)[0]
    return trainer.val_of_saved(weights) if trainer.total_epochs else None


@contextmanager
def _keeping_weights(trainer: Trainer, folder: SeedFolder) -> Iterator[None]:
    """Saves the trained weights if the method breaks a rule inside the block."""
    try:
        yield
    except BrokenRule as fault:
        if not trainer.total_epochs:
            raise
        if trainer.rank.index == 0 and len(trainer.history.epochs) == trainer.total_epochs:
            save_finished(trainer, folder.checkpoint)
        elif trainer.rank.index == 0:
            checkpoints.save_model(folder.model, trainer.model.state_dict(), trainer.experiment.model_spec.vocabulary)
        trainer.rank.gather(None)  # wait for the save, because the first rank that ends stops all others
        raise BrokenRule(f"{fault}\nThe trained weights are kept in the seed's {folder.model.name}.") from None


def _notes(trainer: Trainer) -> list[str]:
    compiled = trainer.optimization.compiled if trainer.total_epochs else None
    notes = [f"It trained without train.compile: {compiled.refusal}."] if compiled and compiled.refusal else []
    if trainer.unused_parent_tensors:
        notes.append(f"It has no place for {list_names(trainer.unused_parent_tensors, 3)}, which its parent had.")
    if trainer.history.restarted:
        notes.append(f"It started again after an interruption, because {trainer.history.restarted}.")
    if names := trainer.history.unrepeatable:
        notes.append(f"torch has no deterministic kernel for {', '.join(names)}, so this seed may not repeat exactly.")
    return notes


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"czsl-bench": __version__, "python": platform.python_version()}
    for name in ("torch", "torchvision", "timm", "accelerate", "ray", "numpy", "pillow"):
        with suppress(PackageNotFoundError):  # Ray is installed only on Linux
            versions[name] = version(name)
    return versions


def environment_info(rank: Rank, seconds: dict[str, float]) -> dict[str, Any]:
    """Returns the library versions, the hardware and the times for a record."""
    transformers = {"transformers": version("transformers")} if "transformers" in sys.modules else {}
    return {
        "versions": _versions() | transformers,
        "hardware": {
            "device": torch.cuda.get_device_name(rank.device) if rank.device.type == "cuda" else "cpu",
            "cpu": f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": rank.resources.threads,
            "gpus": rank.resources.gpus,
            "gpu_ids": list(rank.resources.gpu_ids),
            "peak_memory": peak_memory(),
            "peak_gpu_memory": torch.cuda.max_memory_allocated(rank.device) if rank.device.type == "cuda" else 0,
        },
        "times": {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            **{name: round(value, 3) for name, value in seconds.items()},
        },
    }
