"""Searches each method's settings on val, with the same number of trials for each method."""

import logging
import random
import textwrap
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from czsl_bench.config.settings import Range
from czsl_bench.config.validation import flatten, nest
from czsl_bench.errors import UserError, printable
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.launch.resources import ResourceOptions, ResourceRequest
from czsl_bench.plugins.inheritance import starting_card
from czsl_bench.records.formats import Budget
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.tuned_settings import Trial, Tuning
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.planned import PlannedExperiment
from czsl_bench.sweeps.progress import ProgressDisplay
from czsl_bench.sweeps.runner import ready

_BUDGET_KEYS = ("train.epochs", "train.eval_every", "train.eval_from")
_DEFAULT_SPACE = {"train.lr": Range(log=(1e-5, 1e-2)), "train.weight_decay": Range(log=(1e-6, 1e-3))}
log = logging.getLogger(__name__)


class _SampledTrial(NamedTuple):
    values: dict[str, Any]
    experiment: ExperimentSpec | None
    error: str | None = None  # each value is allowed, but not all of them together


def _space(plan: Plan, planned: PlannedExperiment) -> Mapping[str, Range]:
    run = planned.experiment.run
    if not planned.experiment.settings.train.epochs:
        raise UserError("`tune` compares trials while they train. With train.epochs = 0, use `run --grid` instead.")
    card = starting_card(planned.entry, planned.experiment.model_spec.plugin.load())
    space = plan.spec.config.space(run.method, card, run.dataset) or _DEFAULT_SPACE
    for key, dimension in space.items():
        if key in _BUDGET_KEYS:
            raise UserError(f"{key} belongs to the budget, so it cannot be searched. Take it out of the space.")
        if key == "train.init_from":
            raise UserError("train.init_from cannot be searched. To compare several parents, give it to --grid.")
        for value in dimension.extremes():
            plan.with_values(planned, {key: value})
    return space


def _sampled_trials(plan: Plan, planned: PlannedExperiment, count: int) -> Iterator[_SampledTrial]:
    """Draws the trials. Each is resolved as `run` would resolve it, so it gets the inputs that its settings need."""
    space = _space(plan, planned)
    generator = random.Random(0)
    for _ in range(count):
        values = {key: dimension.draw(generator) for key, dimension in space.items()}
        try:
            experiment = plan.with_values(planned, values).without_test()
        except UserError as error:
            yield _SampledTrial(values, None, str(error))
        else:
            # Store the values as a record holds them ("SGD" as "sgd"), so that a later run is recognised as tuned.
            resolved = flatten(experiment.settings.model_dump(mode="json"))
            values = {key: value if resolved.get(key) is None else resolved[key] for key, value in values.items()}
            yield _SampledTrial(values, experiment)


def run_searches(
    plan: Plan, options: ResourceOptions, trials: int, display: ProgressDisplay, trackers: tuple[str, ...] = ()
) -> Iterator[tuple[PlannedExperiment, Tuning, Path]]:
    """Tunes each experiment of the plan. Yields the experiment, the result, and the file in which that is saved."""
    sampled = {planned: list(_sampled_trials(plan, planned, trials)) for planned in plan.experiments}
    for planned in plan.experiments:
        planned.folders = [SeedFolder(Path(f"{plan.runs.experiment(planned.experiment.run)}.search"))]
        planned.require_finished_parent()

    def trial_experiments(planned: PlannedExperiment) -> list[ExperimentSpec]:
        trained = planned.experiment.run.marks.trained
        return [trial.experiment for trial in sampled[planned] if trial.experiment and trained]

    with ready(plan, options, display, trials, trial_experiments) as requests:
        for planned, request in requests:
            run = planned.experiment.run
            if not run.marks.trained:
                log.info(f"{run.method} has nothing to train, so it is not tuned.")
            elif tuning := _search(planned, request, sampled[planned], trackers, display):
                yield planned, tuning, tuning.save(plan.runs.root, run)
            else:
                plan.refused.append(
                    f"Every trial of {planned.experiment.title} failed. Correct the method or its space."
                )


def _search(
    planned: PlannedExperiment,
    request: ResourceRequest,
    sampled: Sequence[_SampledTrial],
    trackers: tuple[str, ...],
    display: ProgressDisplay,
) -> Tuning | None:
    from czsl_bench.launch.trials import run_search  # imported here, because it imports Ray

    experiment = planned.experiment
    finished: list[Trial] = []

    def ended(values: dict[str, Any], report: Mapping[str, Any]) -> None:
        if report.get("error"):
            outcome, result = {"error": report["error"]}, f"failed.\n{report['error']}"
        else:
            outcome = {key: report.get(key) for key in ("val_auc", "epoch", "folder")}
            result = f"val AUC {report['val_auc']:.1f} by epoch {report['epoch']}"
        finished.append(Trial(settings=nest(values), **outcome))
        shown = ", ".join(
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()
        )
        display.ended(f"{experiment.title}, trial {len(finished)} of {len(sampled)}", f"{shown}: {result}")

    jobs = []
    values_of = {}
    search_id = uuid.uuid4().hex[:5]
    for number, trial in enumerate(sampled):
        if trial.experiment:
            folder = SeedFolder(planned.folders[0].path / f"trial-{search_id}_{number:05}")
            jobs.append(replace(planned.job(0, trackers), experiment=trial.experiment, folder=folder))
            values_of[folder] = trial.values
        else:
            ended(trial.values, {"error": trial.error})
    if jobs:
        run_search(jobs, request, lambda job, report: ended(values_of[job.folder], report))
    return Tuning.of(experiment.run, Budget(trials=len(sampled), epochs=experiment.settings.train.epochs), finished)


def as_settings(found: Iterable[tuple[ExperimentSpec, Tuning]]) -> str:
    """Returns the chosen settings in the form of bench.toml.

    That file identifies a dataset by its name, so the settings for a second dataset of the same name become a comment.
    """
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
