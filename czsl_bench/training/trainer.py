"""The training loop that all methods share."""

import math
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from czsl_bench.api import Batch
from czsl_bench.errors import UserError
from czsl_bench.evaluation.summary import Summary
from czsl_bench.experiments.readers import open_reader
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.files import digest
from czsl_bench.model import checkpoints
from czsl_bench.model.building import seed_everything
from czsl_bench.model.module import Model
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.heartbeat import beat
from czsl_bench.runtime.rank import Rank
from czsl_bench.scoring import rules
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.system import return_freed_memory
from czsl_bench.training.history import History
from czsl_bench.training.loader import LoadedTrainingSet, TrainLoader
from czsl_bench.training.method_state import MethodState
from czsl_bench.training.optimizers import Schedule
from czsl_bench.training.rebuilding import RebuildCheck, other_val_auc, rebuilt
from czsl_bench.training.repeatability import naming_unrepeatable
from czsl_bench.training.resuming import fingerprints, save_checkpoint
from czsl_bench.training.sampler import EpochPlan, Sampler
from czsl_bench.training.starting import start_from, study
from czsl_bench.training.step import Optimization, train_step
from czsl_bench.training.step.shards import step_shards
from czsl_bench.training.step.totals import Totals


class Callback:
    """The base class of observers of a seed's training. A callback must not change the results."""

    def on_train_start(self, trainer: "Trainer") -> None:
        """Is called before the first epoch, after any checkpoint has been loaded."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """Is called after each epoch, whose entry is the last of `trainer.history.epochs`."""


class Trainer:
    """Trains one seed on one rank, and keeps the weights with the best val AUC. Use it as a context manager."""

    def __init__(
        self,
        experiment: ExperimentSpec,
        seed: int,
        rank: Rank,
        model: Model | None = None,
        parent: SeedFolder | None = None,
    ) -> None:
        self.experiment = experiment
        self.seed = seed
        self.rank = rank
        self.train = experiment.settings.train
        workers = self.train.workers or rank.resources.threads
        self.pool = ThreadPoolExecutor(workers)
        self.model = model or experiment.model_spec.build(seed, rank.device)
        self.history = History()
        self.unused_parent_tensors: list[str] = []  # the parent's tensors that this method does not have
        assert bool(parent) == bool(self.train.init_from), "a second stage needs the folder of its parent's seed"
        if parent:
            weights = checkpoints.load_model(parent.model)[0]
            self.unused_parent_tensors = start_from(
                self.model, weights, bool(experiment.parent and experiment.parent.marks.adapted)
            )
            self.history.parent_weights = checkpoints.weights_digest(weights)
        if self.model.needs.text:
            return_freed_memory()
        if rank.count > 1 and rank.device.type == "cuda":
            self.model.sync_batch_norm()
        self.evaluator = Evaluator(experiment, self.model, rank, self.pool)
        self.differs_by_rank: list[str] = []
        self.best_weights: dict[str, Tensor] = {}
        if self.model.takes_steps:
            self.total_epochs = self.train.epochs
        elif self.model.trains:  # it has no steps, but it needs one epoch to study the training set or to be evaluated
            self.total_epochs = min(1, self.train.epochs)
        else:
            self.total_epochs = 0
        if self.total_epochs:
            self.frozen_at_first = rules.frozen_checksums(self.model)
            self.optimization = Optimization(self.model, self.train, rank)
            self.loader = TrainLoader(
                experiment,
                open_reader(experiment, "train", rank.device, self.pool, rank.gpu_share, workers),
                rank.device,
                seed,
            )
            self.sampler = Sampler(self.loader.pairs, experiment.settings.protocol.views, seed, self.model.needs)
            self.steps = step_shards(len(self.loader.pairs), self.train, rank.index, rank.count)
            self.steps = self.steps if self.model.takes_steps else []
            self.schedule = Schedule(self.optimization.optimizers, self.train, max(len(self.steps), 1))
            self.optimization.on_update = self.schedule.note_rates
            self.trainable = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
            self.method_state = MethodState(self.model, self.optimization.optimizers)
            self.rebuild_check = RebuildCheck(self.evaluator, self.method_state)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown(cancel_futures=True)

    def fit(self, callbacks: Sequence[Callback] = ()) -> None:
        """Trains the remaining epochs."""
        with naming_unrepeatable(self.history.unrepeatable):
            self._fit(callbacks)

    def _fit(self, callbacks: Sequence[Callback]) -> None:
        history = self.history
        beat()
        for callback in callbacks:
            callback.on_train_start(self)
        while len(history.epochs) < self.total_epochs:
            done = len(history.epochs)
            started = time.perf_counter()
            entry: dict[str, Any] = {"epoch": done + 1, "losses": self.train_epoch(done)}
            if logged := self._means(self.optimization.logged):
                entry["logged"] = {name: mean if math.isfinite(mean) else None for name, mean in logged.items()}
            trained = time.perf_counter()
            if self.train.validates(entry["epoch"]) or entry["epoch"] == self.total_epochs:
                entry["val_auc"] = self._validate(entry["epoch"])
            history.seconds["train"] += trained - started
            history.seconds["eval"] += time.perf_counter() - trained
            history.epochs.append(entry)
            if self.rank.count > 1:
                self._compare_ranks()
            for callback in callbacks:
                callback.on_epoch_end(self)

    def _validate(self, epoch: int) -> float:
        """Returns the val AUC, and keeps a copy of the weights if it is the best so far."""
        self.evaluator.raise_if_any_rank_failed(rules.changed_towers(self.model, self.frozen_at_first))
        with self.optimization.average.applied():
            summary = self.evaluator.summaries("val")[0]
            auc = self.evaluator.auc(summary)
            if auc > self.history.best_auc:
                self.best_weights = checkpoints.snapshot(self.model.state_dict())
                self.rebuild_check.require(self.best_weights, summary, is_first=self.history.best_epoch is None)
                self.history.best_epoch = epoch
                self.history.best_auc = auc
        self.model.take_logged()  # discard the values that the method has logged during scoring
        return auc

    def val_of_saved(self, weights: Mapping[str, Tensor]) -> dict[float | None, Summary]:
        """Ends the training, and returns the val summaries of a newly built method with the selected weights.

        The new method replaces the trained one.
        """
        changed = self.method_state.changes().names
        del self.model, self.evaluator.model, self.optimization, self.schedule, self.loader
        del self.method_state, self.rebuild_check, self.trainable
        if self.experiment.model_spec.loads_backbone:  # two copies of the backbone may not fit in memory
            self.rank.accelerator.free_memory()
            if self.train.compile:
                torch.compiler.reset()
        self.model = self.evaluator.model = rebuilt(self.evaluator, weights, self.seed)
        beat()
        val = self.evaluator.val_by_option()
        self.evaluator.raise_if_any_rank_failed(
            other_val_auc(self.history.best_auc, self.evaluator.auc(val[None]), changed)
        )
        return val

    def train_epoch(self, epoch: int) -> dict[str, float]:
        """Trains one epoch, and returns the mean of each loss. The means are the only values read from the device."""
        weights = self._study(epoch) if self.model.studies else None
        seed_everything("epoch", self.seed, epoch, self.rank.index)
        self.optimization.wrapped.train()
        self.optimization.attends = None
        self.model.method.start_epoch(epoch)

        fed = np.zeros((len(self.loader.pairs), 2), dtype=np.int64)
        batches = self._batches(self.sampler.epoch(epoch, weights), fed)
        started = time.perf_counter()
        for step, shards in enumerate(self.steps, epoch * len(self.steps)):
            self.schedule.start_step(step)
            train_step(self.optimization, shards, batches)
        batches.close()
        losses = self._means(self.optimization.losses)  # this waits for the device, so the time below is complete
        self.history.seconds["steps"] += time.perf_counter() - started
        self.rank.share_buffers(self.model)

        if self.steps and (epoch == 0 or weights is not None):
            # Each position was filled by one rank, or with the same values by all ranks.
            fed = np.bitwise_or.reduce(self.rank.gather(fed))
            fed[:, 0] = self.loader.ids.numpy()[fed[:, 0]]
            self.history.stream = digest(fed.tobytes(), *filter(None, [self.history.stream]))
            self.history.weighted |= weights is not None
        if broken := [name for name, mean in losses.items() if not math.isfinite(mean)]:
            raise UserError(
                f"The loss '{broken[0]}' became NaN or infinite in epoch {epoch + 1}. Lower train.lr, or look for a "
                "division by zero, the logarithm of zero, or a mean over no samples."
            )
        return losses

    def _study(self, epoch: int) -> Tensor | None:
        seed_everything("study", self.seed, epoch)
        size = self.train.micro_batch or self.train.batch_size
        training = LoadedTrainingSet(self.loader, self.model, self.sampler, epoch, size)
        # Ranks may round differently but must draw the same images, so all use the first rank's weights.
        return self.rank.gather(study(self.model, training, epoch))[0]

    def _batches(self, plan: EpochPlan, fed: np.ndarray) -> Generator[Batch, None, None]:
        """Yields the epoch's batches, and records each image and view in `fed`.

        The time spent waiting for a batch is subtracted from the time of the steps.
        """
        places = [shard.places for shards in self.steps for shard in shards]
        asked = time.perf_counter()
        for own, (batch, samples) in zip(places, self.loader.batches(plan, places), strict=True):
            fed[own, 0] = samples.images.numpy()
            fed[own, 1] = samples.views.numpy()
            self.history.seconds["steps"] -= time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def _means(self, totals: Totals) -> dict[str, float]:
        """Returns the epoch's means over all ranks.

        A loss is averaged over all images of the epoch. A logged value is averaged over the images for which it was
        logged.
        """
        sums: dict[str, list[tuple[float, float]]] = {}
        for of_a_rank in self.rank.gather(totals.read()):
            for name, weighted in of_a_rank.items():
                sums.setdefault(name, []).append(weighted)
        everything = len(self.loader.pairs) * self.rank.count if totals is self.optimization.losses else None
        return {
            name: sum(total / (everything or sum(weight for _, weight in parts)) for total, _ in parts)
            for name, parts in sums.items()
        }

    def save(self, path: Path) -> None:
        """Saves a checkpoint from which training can resume."""
        self.history.reads |= self.experiment.model_spec.undeclared_reads()
        save_checkpoint(self, path)
        beat()

    def _compare_ranks(self) -> None:
        """Notes the variables in which the ranks differ, because a checkpoint holds only the first rank's state."""
        states = self.rank.gather(fingerprints(self.method_state.changes()))
        names = {name for state in states for name in state}
        self.differs_by_rank = sorted(name for name in names if len({state.get(name) for state in states}) > 1)
