"""`tune`: searches each method's space on val, with the same number of trials for each."""

import logging
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from czsl_bench.config.settings import Range
from czsl_bench.config.validation import flatten, nest
from czsl_bench.errors import UserError, printable
from czsl_bench.experiments.spec import Experiment
from czsl_bench.launch.resources import ResourceOptions, ResourceRequest
from czsl_bench.launch.search_trial import with_values
from czsl_bench.plugins.inheritance import starting_card
from czsl_bench.records.formats import Budget
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.tuning import Trial, Tuning
from czsl_bench.sweeps.plan import Plan, PlannedExperiment
from czsl_bench.sweeps.progress import ProgressDisplay
from czsl_bench.sweeps.runner import ready

_BUDGET_KEYS = ("train.epochs", "train.eval_every", "train.eval_from")
_WITHOUT_A_CARD = {"train.lr": Range(log=(1e-5, 1e-2)), "train.weight_decay": Range(log=(1e-6, 1e-3))}
log = logging.getLogger(__name__)


def _space(plan: Plan, planned: PlannedExperiment) -> Mapping[str, Range]:
    run = planned.experiment.run
    card = starting_card(planned.entry, planned.experiment.model_spec.plugin.load())
    space = plan.spec.config.space(run.method, card, run.dataset) or _WITHOUT_A_CARD
    for key, dimension in space.items():
        if key in _BUDGET_KEYS:
            raise UserError(f"{key} belongs to the budget, so it cannot be searched. Take it out of the space.")
        for value in dimension.extremes():
            with_values(planned.experiment, {key: value})
    return space


def run_searches(
    plan: Plan, options: ResourceOptions, trials: int, display: ProgressDisplay, trackers: tuple[str, ...] = ()
) -> Iterator[tuple[PlannedExperiment, Tuning, Path]]:
    spaces = {id(planned): _space(plan, planned) for planned in plan.experiments}
    for planned in plan.experiments:
        folder = Path(f"{plan.runs.experiment(planned.experiment.run)}.search")
        planned.experiment = replace(planned.experiment.without_test(), trackers=trackers)
        planned.folders = [SeedFolder(folder)]  # it gets the trials' logs, and never a record
    with ready(plan, options, display, trials) as requests:
        for planned, request in requests:
            run = planned.experiment.run
            if not run.marks.trained:
                log.info(f"{run.method} has nothing to train, so it is not tuned.")
            elif tuning := _search(planned, request, spaces[id(planned)], trials, display):
                yield planned, tuning, tuning.save(plan.runs.root, run)
            else:
                plan.refused.append(
                    f"Every trial of {planned.experiment.title} failed. Correct the method or its space."
                )


def _search(
    planned: PlannedExperiment,
    request: ResourceRequest,
    space: Mapping[str, Range],
    trials: int,
    display: ProgressDisplay,
) -> Tuning | None:
    from czsl_bench.launch.trials import run_search  # only now, as it imports Ray

    experiment, finished = planned.experiment, list[Trial]()

    def ended(values: dict[str, Any], report: dict[str, Any]) -> None:
        outcome = {
            key: report.get(key) for key in (["error"] if report.get("error") else ["val_auc", "epoch", "folder"])
        }
        finished.append(Trial(settings=nest(_as_resolved(experiment, values)), **outcome))
        shown = ", ".join(
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()
        )
        result = (
            f"failed.\n{report['error']}"
            if report.get("error")
            else f"val AUC {report['val_auc']:.1f} by epoch {report['epoch']}"
        )
        display.ended(f"{experiment.title}, trial {len(finished)} of {trials}", f"{shown}: {result}")

    run_search(experiment, request, space, trials, ended, planned.folders[0].path)
    return Tuning.of(experiment.run, Budget(trials=trials, epochs=experiment.settings.train.epochs), finished)


def _as_resolved(experiment: Experiment, values: Mapping[str, Any]) -> dict[str, Any]:
    """As a run's settings will hold them, so that the run is known to be tuned: "SGD" as "sgd", a set sorted."""
    try:
        resolved = flatten(with_values(experiment, values).settings.model_dump(mode="json"))
    except UserError:  # each value is allowed, but not all together
        resolved = {}
    return {key: value if resolved.get(key) is None else resolved[key] for key, value in values.items()}


def as_settings(found: Iterable[tuple[Experiment, Tuning]]) -> str:
    """In the form of bench.toml. That knows a dataset by its name, so a second of the same name becomes a comment."""
    methods: dict[str, Any] = {}
    comments = ""
    for experiment, tuning in found:
        method, dataset = experiment.run.method, experiment.run.dataset
        datasets = methods.setdefault(method, {"datasets": {}})["datasets"]
        if dataset in datasets:
            heading = f"For {printable(experiment.origin.dataset)}, of the same name. `run --tuned` tells them apart.\n"
            table = tomli_w.dumps({"methods": {method: {"datasets": {dataset: tuning.chosen}}}})
            comments += "\n" + textwrap.indent(heading + table, "# ")
        datasets.setdefault(dataset, tuning.chosen)
    return tomli_w.dumps({"methods": methods}) + comments
