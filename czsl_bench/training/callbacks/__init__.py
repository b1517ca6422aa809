"""The callbacks that the first rank runs between epochs."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from czsl_bench.records.seed_folder import SeedProgress
from czsl_bench.training.trainer import Callback, Trainer

_SAVE_INTERVAL = 20  # in multiples of the time that a save takes, when train.checkpoint_every is 0
_SECONDS_BETWEEN_REPORTS = 0.2
log = logging.getLogger(__name__)


class CheckpointCallback(Callback):
    """Saves a checkpoint every `every` epochs or, if that is 0, whenever saving takes at most 5% of the time."""

    def __init__(self, path: Path, every: int) -> None:
        self.path = path
        self.every = every
        self.next_save = 0.0

    def on_epoch_end(self, trainer: Trainer) -> None:
        now = time.perf_counter()
        epochs_done = len(trainer.history.epochs)
        is_due = epochs_done % self.every == 0 if self.every else now >= self.next_save
        if is_due:
            trainer.save(self.path)
            self.next_save = now + _SAVE_INTERVAL * (time.perf_counter() - now)


class ProgressCallback(Callback):
    """Reports the seed's progress after each epoch, but at most five times a second."""

    def __init__(self, report: Callable[[SeedProgress], None]) -> None:
        self.report = report
        self.next_report = 0.0

    def on_train_start(self, trainer: Trainer) -> None:
        self.report(_progress(trainer))

    def on_epoch_end(self, trainer: Trainer) -> None:
        now = time.perf_counter()
        if now >= self.next_report or len(trainer.history.epochs) == trainer.total_epochs:
            self.report(_progress(trainer))
            self.next_report = now + _SECONDS_BETWEEN_REPORTS


class EpochLineCallback(Callback):
    """Logs one plain line for each epoch. Unlike a progress bar, this does not disturb prints or a debugger."""

    def on_train_start(self, trainer: Trainer) -> None:
        if done := len(trainer.history.epochs):
            log.info(f"Going on after epoch {done}.")

    def on_epoch_end(self, trainer: Trainer) -> None:
        entry = trainer.history.epochs[-1]
        values = {**entry["losses"], **entry.get("logged", {})}
        parts = [f"{name} {math.nan if value is None else value:.4g}" for name, value in values.items()]
        if "val_auc" in entry:
            parts.append(f"{trainer.experiment.run.headline_metric.name('val')} {entry['val_auc']:.1f}")
        log.info(f"Epoch {entry['epoch']}/{trainer.total_epochs}: {', '.join(parts)}")


def _progress(trainer: Trainer) -> SeedProgress:
    history = trainer.history
    total = trainer.total_epochs
    done = len(history.epochs)
    spent = history.seconds["train"] + history.seconds["eval"]
    loss = sum(history.epochs[-1]["losses"].values()) if done else None
    val_auc = next((entry["val_auc"] for entry in reversed(history.epochs) if "val_auc" in entry), None)
    return SeedProgress(done, total, loss, val_auc, spent / done * (total - done) if done else None)
