"""One trial of a search: it trains with sampled settings and reports val alone."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from czsl_bench.config import checked_settings
from czsl_bench.training.experiment import Experiment
from czsl_bench.training.loop import Trainer
from czsl_bench.training.ranks import Allotment, Rank, launch
from czsl_bench.validation import flatten


class Stopped(BaseException):
    """The scheduler has ended the trial, which is no fault of the method's."""


def with_values(experiment: Experiment, values: Mapping[str, Any]) -> Experiment:
    plugin = experiment.blueprint.plugin
    settings = checked_settings(
        {**flatten(experiment.settings.model_dump()), **values}, plugin.name, plugin.load().Config
    )
    return dataclasses.replace(experiment, blueprint=dataclasses.replace(experiment.blueprint, settings=settings))


def run_attempt(
    experiment: Experiment, values: Mapping[str, Any], allotment: Allotment, report: Callable[[dict[str, Any]], None]
) -> None:
    def work(allotment: Allotment) -> None:
        sampled = with_values(experiment, values)
        with Trainer(sampled, 0, Rank(allotment, sampled.settings.train.precision)) as trainer:
            for entry in trainer.epochs():
                if "val_auc" in entry:
                    report({"epoch": entry["epoch"], "val_auc": trainer.history.best_auc})

    try:
        if error := launch(work, experiment.blueprint.plugin.explain, allotment):
            report({"epoch": 0, "val_auc": -1.0, "error": error})
    except Stopped:
        raise SystemExit(0) from None
