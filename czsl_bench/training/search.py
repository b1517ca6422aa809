"""`tune`: searches each method's space on val, with the same number of trials for each."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from czsl_bench import registry
from czsl_bench.errors import UserError
from czsl_bench.results.layout import SeedFolder
from czsl_bench.results.records import Budget
from czsl_bench.results.tuning import Tuning
from czsl_bench.settings import Range
from czsl_bench.training.attempt import with_values
from czsl_bench.training.plan import Item, Plan
from czsl_bench.training.resources import Request, Wish
from czsl_bench.training.sweep import Display, ready
from czsl_bench.validation import nest

_BUDGET_KEYS = ("train.epochs", "train.eval_every")
_WITHOUT_A_CARD = {"train.lr": Range(log=(1e-5, 1e-2)), "train.weight_decay": Range(log=(1e-6, 1e-3))}
log = logging.getLogger(__name__)


def _space(plan: Plan, item: Item) -> Mapping[str, Range]:
    run = item.experiment.run
    space = plan.order.config.space(run.method, registry.method_card(item.entry), run.dataset) or _WITHOUT_A_CARD
    for key, dimension in space.items():
        if key in _BUDGET_KEYS:
            raise UserError(f"{key} belongs to the budget, so it cannot be searched. Take it out of the space.")
        for value in dimension.extremes():
            with_values(item.experiment, {key: value})
    return space


def run_searches(plan: Plan, wish: Wish, trials: int, display: Display) -> Iterator[tuple[Item, Tuning, Path]]:
    spaces = {id(item): _space(plan, item) for item in plan.items}
    for item in plan.items:
        item.experiment = item.experiment.without_test()
        item.folders = [
            SeedFolder(plan.runs.experiment(item.experiment.run) / "search")
        ]  # never finished, never written
    with ready(plan, wish, display) as requests:
        for item, request in requests:
            run = item.experiment.run
            if not run.marks.trained:
                log.info(f"{run.method} has nothing to train, so it is not tuned.")
            elif tuning := _search(item, request, spaces[id(item)], trials, display):
                yield item, tuning, tuning.save(plan.runs.root, run.method, run.dataset)
            else:
                plan.refused.append(f"Every trial of {item.experiment.title} failed. Correct the method or its space.")


def _search(item: Item, request: Request, space: Mapping[str, Range], trials: int, display: Display) -> Tuning | None:
    from czsl_bench.training.trials import run_search  # only now, as it imports Ray

    experiment, finished = item.experiment, []

    def ended(values: dict[str, Any], report: dict[str, Any]) -> None:
        finished.append((-1.0 if report.get("error") else report["val_auc"], values))
        shown = ", ".join(
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()
        )
        result = (
            f"failed.\n{report['error']}"
            if report.get("error")
            else f"val AUC {report['val_auc']:.1f} by epoch {report['epoch']}"
        )
        display.ended(f"{experiment.title}, trial {len(finished)} of {trials}", f"{shown}: {result}")

    run_search(experiment, request, space, trials, ended)
    val_auc, values = max(finished, key=lambda attempt: attempt[0])
    budget = Budget(trials=trials, epochs=experiment.settings.train.epochs)
    return (
        Tuning(split=experiment.run.content.split, val_auc=val_auc, budget=budget, chosen=nest(values))
        if val_auc >= 0
        else None
    )
