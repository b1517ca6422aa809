"""The one training loop."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from czsl_bench.api import Batch
from czsl_bench.errors import UserError
from czsl_bench.files import digest
from czsl_bench.settings import Train
from czsl_bench.training import checkpoints
from czsl_bench.training.allocator import return_freed_memory
from czsl_bench.training.experiment import Experiment, Learner, seed_everything
from czsl_bench.training.feed import Feed, open_store
from czsl_bench.training.judge import Judge
from czsl_bench.training.ranks import Rank
from czsl_bench.training.sampler import Sampler, shares


@dataclass
class History:
    """With the weights and the optimiser, all that a resumed run needs: no draw depends on an earlier epoch."""

    epochs: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    best_auc: float = -1.0
    stream: str | None = None
    resumed: list[int] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"steps": 0.0, "train": 0.0, "eval": 0.0})


def make_optimizer(learner: Learner, train: Train) -> torch.optim.Optimizer:
    groups = [{"lr": train.lr, **group} for group in learner.method.param_groups(train.lr)]
    if learner.backbone is not None:
        groups.append({"params": learner.backbone.parameters(), "lr": train.backbone_lr})
    groups = [{**group, "params": [p for p in group["params"] if p.requires_grad]} for group in groups]
    optimizer = torch.optim.Adam if train.optimizer == "adam" else torch.optim.SGD
    # The fused kernels take a gradient's memory layout to be its parameter's, which channels-last weights break.
    fused = all(parameter.is_contiguous() for parameter in learner.parameters())
    return optimizer(
        [group for group in groups if group["params"]], lr=train.lr, weight_decay=train.weight_decay, fused=fused
    )


class Trainer:
    def __init__(self, experiment: Experiment, seed: int, rank: Rank) -> None:
        self.experiment, self.seed, self.rank, self.train = experiment, seed, rank, experiment.settings.train
        self.pool = ThreadPoolExecutor(self.train.workers or rank.allotment.threads)
        self.learner = experiment.blueprint.build(seed, rank.device)
        if self.learner.needs.text:
            return_freed_memory()
        if rank.count > 1 and rank.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(self.learner)
        self.judge = Judge(experiment, self.learner, rank, self.pool)
        self.history = History()
        self.best_weights: dict[str, Tensor] = {}
        self.total_epochs = self.train.epochs if self.learner.trains else 0
        if self.learner.trains:
            optimizer = make_optimizer(self.learner, self.train)
            self.rates = [group["lr"] for group in optimizer.param_groups]
            self.model, self.optimizer = rank.accelerator.prepare(self.learner, optimizer)
            self.feed = Feed(
                experiment, open_store(experiment, "train", rank.device, self.pool, rank.gpu_share), rank.device
            )
            self.sampler = Sampler(
                self.feed.pairs, experiment.settings.protocol.views, seed, self.learner.needs.partners
            )

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown(cancel_futures=True)

    def epochs(self) -> Iterator[dict[str, Any]]:
        """Trains the epochs that are left, and yields each one's entry in the history."""
        history = self.history
        while (done := len(history.epochs)) < self.total_epochs:
            started = time.perf_counter()
            entry: dict[str, Any] = {"epoch": done + 1, "losses": self.train_epoch(done)}
            trained = time.perf_counter()
            if entry["epoch"] % self.train.eval_every == 0 or entry["epoch"] == self.total_epochs:
                entry["val_auc"] = self.judge.val_auc()
                if entry["val_auc"] > history.best_auc:
                    history.best_epoch, history.best_auc = entry["epoch"], entry["val_auc"]
                    self.best_weights = checkpoints.snapshot(self.learner.state_dict())
            history.seconds["train"] += trained - started
            history.seconds["eval"] += time.perf_counter() - trained
            history.epochs.append(entry)
            yield entry

    def train_epoch(self, epoch: int) -> dict[str, float]:
        seed_everything("epoch", self.seed, epoch, self.rank.index)
        factor = self.train.lr_factor ** sum(milestone <= epoch for milestone in self.train.lr_milestones)
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        self.model.train()
        self.learner.method.start_epoch(epoch)

        plan, images = self.sampler.epoch(epoch), len(self.feed.pairs)
        mine = shares(images, self.train.batch_size, self.rank.index, self.rank.count)
        fed = np.zeros((images, 2), dtype=np.int64)
        sums: dict[str, Tensor] = {}
        for share, (batch, picks) in zip(mine, self.feed.batches(plan, (share.places for share in mine)), strict=True):
            fed[share.places, 0], fed[share.places, 1] = picks.images.numpy(), picks.views.numpy()
            for name, loss in self._step(batch, share.weight).items():
                sums[name] = sums.get(name, 0) + loss.detach().double() * (share.weight * share.batch_size)
        self.rank.share_buffers(self.learner)

        if epoch == 0:
            fed = np.bitwise_or.reduce(self.rank.gather(fed))  # each place is one rank's, or alike on all
            fed[:, 0] = self.experiment.dataset.keys[self.experiment.dataset.split.rows("train")[fed[:, 0]]]
            self.history.stream = digest(fed.tobytes())
        return self._mean_losses(sums, images, epoch)

    def _step(self, batch: Batch, weight: float) -> dict[str, Tensor]:
        started = time.perf_counter()
        self.optimizer.zero_grad()
        losses: dict[str, Tensor] = self.model(batch)
        self.rank.accelerator.backward(weight * sum(losses.values()))
        self.optimizer.step()
        self.history.seconds["steps"] += time.perf_counter() - started
        return losses

    def _mean_losses(self, sums: dict[str, Tensor], images: int, epoch: int) -> dict[str, float]:
        means: dict[str, float] = {}
        for totals in self.rank.gather({name: float(total) for name, total in sums.items()}):
            for name, total in totals.items():
                means[name] = means.get(name, 0) + total / (images * self.rank.count)
        if broken := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise UserError(
                f"The loss '{broken[0]}' became NaN or infinite in epoch {epoch + 1}. Lower train.lr, or look for a "
                "division by zero, the logarithm of zero, or a mean over no samples."
            )
        return means

    def save(self, path: Path) -> None:
        moments = {
            f"{index}/{name}": value
            for index, state in self.optimizer.state_dict()["state"].items()
            for name, value in state.items()
            if value is not None
        }
        scaler = self.rank.accelerator.scaler
        notes = {"history": asdict(self.history), "scaler": scaler and scaler.state_dict()}
        checkpoints.save(
            path, {"weights": self.learner.state_dict(), "optimizer": moments, "best": self.best_weights}, notes
        )

    def resume(self, path: Path) -> None:
        groups, notes = checkpoints.load(path)
        self.learner.load_state_dict(groups["weights"])
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in groups.get("optimizer", {}).items():
            index, _, name = key.partition("/")
            state.setdefault(int(index), {})[name] = value
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        if notes["scaler"] and self.rank.accelerator.scaler:
            self.rank.accelerator.scaler.load_state_dict(notes["scaler"])
        self.best_weights, self.history = groups.get("best", {}), History(**notes["history"])
        self.history.resumed.append(len(self.history.epochs))
