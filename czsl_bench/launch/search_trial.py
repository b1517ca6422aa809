"""One trial of a search: it trains with sampled settings and reports val alone."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from czsl_bench.config.precedence import checked_settings
from czsl_bench.experiments.spec import Experiment
from czsl_bench.launch.isolation.imports import import_for_training
from czsl_bench.launch.ranks import launch
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.training.callbacks.trackers import tracking
from czsl_bench.training.trainer import Callback, Trainer


class Stopped(BaseException):
    """The scheduler has ended the trial, which is no fault of the method's."""


class TuneReportCallback(Callback):
    """Gives the scheduler the best val AUC so far, whenever val has been checked."""

    def __init__(self, report: Callable[[dict[str, Any]], None], folder: Path | None = None) -> None:
        self.report, self.folder = report, folder and folder.name

    def on_epoch_end(self, trainer: Trainer) -> None:
        if "val_auc" in (entry := trainer.history.epochs[-1]):
            self.report({"epoch": entry["epoch"], "val_auc": trainer.history.best_auc, "folder": self.folder})


def with_values(experiment: Experiment, values: Mapping[str, Any]) -> Experiment:
    plugin = experiment.model_spec.plugin
    settings = checked_settings({**experiment.settings.model_dump(), **values}, plugin.name, plugin.load().Config)
    return dataclasses.replace(experiment, model_spec=dataclasses.replace(experiment.model_spec, settings=settings))


def run_search_trial(
    experiment: Experiment,
    values: Mapping[str, Any],
    resources: TrialResources,
    report: Callable[[dict[str, Any]], None],
    folder: Path | None = None,
) -> None:
    """`folder` is the trial's own, for the trackers' files."""

    def work(resources: TrialResources) -> None:
        import_for_training(experiment.model_spec.plugin)
        sampled = with_values(experiment, values)
        with (
            Trainer(sampled, 0, Rank(resources, sampled.settings.train.precision)) as trainer,
            tracking(sampled, 0, folder or Path(), sampled.trackers if folder else ()) as tracker,
            suppress(Stopped),  # which a tracker must not take for a failure
        ):
            trainer.fit([tracker, TuneReportCallback(report, folder)])

    if error := launch(work, experiment.model_spec.plugin.explain, resources):
        with suppress(Stopped):
            report({"epoch": 0, "val_auc": -1.0, "error": error})
