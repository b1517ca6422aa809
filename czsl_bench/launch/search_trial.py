"""Runs one trial of a hyperparameter search. It trains with the sampled settings, and reports only val."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from czsl_bench.experiments.job import Job
from czsl_bench.launch.isolation.imports import import_for_training
from czsl_bench.launch.ranks import launch
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.training.callbacks.trackers import tracking
from czsl_bench.training.trainer import Callback, Trainer


class Stopped(BaseException):
    """The scheduler has stopped the trial early. This is not an error of the method."""


class TuneReportCallback(Callback):
    """Reports the best val AUC so far to the scheduler after each evaluation."""

    def __init__(self, report: Callable[[dict[str, Any]], None], folder: Path) -> None:
        self.report = report
        self.folder = folder.name

    def on_epoch_end(self, trainer: Trainer) -> None:
        if "val_auc" in (entry := trainer.history.epochs[-1]):
            self.report({"epoch": entry["epoch"], "val_auc": trainer.history.best_auc, "folder": self.folder})


def run_search_trial(job: Job, resources: TrialResources, report: Callable[[dict[str, Any]], None]) -> None:
    """Trains one trial and calls `report` with its results. It writes the trackers' files, but no record."""
    plugin = job.experiment.model_spec.plugin

    def work(resources: TrialResources) -> None:
        import_for_training(plugin)
        experiment = job.experiment.with_memory_savings(job.savings)
        rank = Rank(resources, experiment.settings.train.precision)
        with (
            Trainer(experiment, job.seed, rank, parent=job.parent) as trainer,
            tracking(experiment, job.seed, job.folder.path, job.trackers) as tracker,
            suppress(Stopped),  # an early stop must not look like a failure to the tracker
        ):
            trainer.fit([tracker, TuneReportCallback(report, job.folder.path)])

    if error := launch(work, plugin.explain, resources):
        with suppress(Stopped):
            report({"epoch": 0, "val_auc": -1.0, "error": error})
