"""Describes what `run` would train and what that needs, for `run --dry-run`."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from czsl_bench.console import print_table
from czsl_bench.errors import format_size, list_names, pluralize
from czsl_bench.features.inputs import first_block
from czsl_bench.launch.memory import PROCESS_BYTES
from czsl_bench.launch.resources import ResourceOptions
from czsl_bench.sweeps.banking import bytes_to_bank, wanted_banks
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.planned import PlannedExperiment
from czsl_bench.sweeps.runner import dry_run_requests

_FLOAT16_BYTES = 2


@dataclass(frozen=True)
class DryRun:
    """A table row for each experiment, and the sentences that follow the table."""

    rows: list[tuple[object, ...]]
    sentences: list[str]

    @classmethod
    def of(cls, plan: Plan, options: ResourceOptions) -> "DryRun":
        requests = dry_run_requests(plan, options)
        rows = [_row(planned, options.processes) for planned in plan.experiments]
        if not requests:
            return cls(rows, [])
        trials = Counter((request.cores, request.gpus) for planned, request in requests for _ in planned.pending())
        sentences = [
            f"{pluralize(number, 'trial')}, each on {pluralize(cores, 'core')} and {gpus:g} GPUs."
            for (cores, gpus), number in trials.items()
        ]
        bank_bytes = bytes_to_bank(wanted_banks(planned.experiment for planned, _ in requests))
        sentences.append(f"The feature bank needs {format_size(bank_bytes)} more in {plan.paths.cache}.")
        return cls(rows, [*sentences, *_hints_on_frozen_blocks(plan)])

    def show(self) -> None:
        print_table(["Experiment", "Preset", "Epochs", "Seeds to train", "Memory of a trial"], self.rows)
        if self.sentences:
            print("", *self.sentences, sep="\n")


def _row(planned: PlannedExperiment, processes: int) -> tuple[object, ...]:
    experiment = planned.experiment
    pending = planned.pending()
    trains = experiment.run.marks.trained and not experiment.is_rescored
    epochs = experiment.settings.train.epochs if trains else 0
    memory = format_size(processes * (PROCESS_BYTES + planned.memory_estimate.memory)) if pending else ""
    return experiment.title, experiment.settings.preset or "", epochs, list_names(pending) or "none", memory


def _hints_on_frozen_blocks(plan: Plan) -> Iterator[str]:
    """Yields what train.bank_blocks would save and cost, for each experiment that could use it."""
    for planned in plan.experiments:
        experiment = planned.experiment
        if not planned.pending() or experiment.is_rescored or experiment.model_spec.banked_block:
            continue
        protocol = experiment.settings.protocol
        extractor = plan.workspace.extractor(protocol)
        frozen_blocks = first_block(experiment.model_spec.needs, extractor.depth)
        if not frozen_blocks:
            continue
        rows_of = experiment.dataset.split.rows
        views = 1 if protocol.views == "fresh" else max(protocol.views, 1)
        all_views = views * len(rows_of("train")) + len(rows_of("val")) + len(rows_of("test"))
        bank_bytes = all_views * math.prod(extractor.shapes["tokens"]) * _FLOAT16_BYTES
        yield (
            f"For {experiment.title}, train.bank_blocks = true would save {frozen_blocks} of the {extractor.depth} "
            f"image blocks in every pass, and take {format_size(bank_bytes)} with {pluralize(views, 'view')}."
        )
