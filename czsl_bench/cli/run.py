"""run."""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import UserError, count, size, some

if TYPE_CHECKING:
    from czsl_bench.launch.resources import ResourceOptions
    from czsl_bench.sweeps.plan import Plan

stall_timeout = click.option(
    "--stall-timeout",
    type=click.FloatRange(1),
    metavar="S",
    help="Stop a seed that takes no step for S seconds.  [default: 900]",
)


@click.command()
@options.method
@options.dataset
@options.seeds
@options.suite
@options.processes
@options.hardware
@stall_timeout
@click.option("--no-ray", is_flag=True, help="Train the seeds one after another, as on Windows and macOS.")
@options.tuned
@options.rescore
@options.grid
@options.name
@options.trackers
@click.option("--dry-run", is_flag=True, help="List what would be trained and what it needs.")
@options.settings(*options.TRAINING)
def run(
    cpus_per_trial: int | None,
    gpus_per_trial: float | None,
    address: str | None,
    stall_timeout: float | None,
    no_ray: bool,
    trackers: tuple[str, ...],
    dry_run: bool,
    **spec: Any,
) -> None:
    """Train the seeds that are missing, and print their table."""
    from rich.console import Console

    from czsl_bench.console import print_table, say
    from czsl_bench.launch.process import refuse_launcher
    from czsl_bench.launch.resources import ResourceOptions
    from czsl_bench.reporting import terminal
    from czsl_bench.reporting.layout.builder import Layout
    from czsl_bench.reporting.leaderboard import Leaderboard
    from czsl_bench.reporting.tables import Style
    from czsl_bench.sweeps.progress import ProgressDisplay
    from czsl_bench.sweeps.runner import run_sweep, sweep_plan

    refuse_launcher("run")
    resource_options = ResourceOptions(
        spec["processes"], cpus_per_trial, gpus_per_trial, address, stall_timeout, no_ray
    )
    with sweep_plan(resource_options, **spec) as plan, ProgressDisplay() as display:
        needs = _needs(plan, resource_options) if dry_run else None
        unfinished = [] if dry_run else run_sweep(plan, resource_options, display, trackers)
    if needs:
        print_table(["Experiment", "Preset", "Epochs", "Seeds to train", "Memory a trial"], needs[0])
        click.echo(needs[1], nl=False)
    elif any(len(planned.pending()) < len(planned.folders) for planned in plan.experiments):
        board = Leaderboard.read(plan.paths.runs, identities=plan.identities())
        terminal.show(Layout(board, Style(purpose="terminal")).tables(), Console())
    if unfinished:
        say(
            f"Error: {count(len(unfinished), 'seed')} failed: {'; '.join(unfinished[:8])}. "
            "The same command tries them again."
        )
    if plan.refused:
        raise UserError("\n".join(plan.refused))
    sys.exit(1 if unfinished else 0)


def _needs(plan: "Plan", resource_options: "ResourceOptions") -> tuple[list[tuple[object, ...]], str]:
    """A table row for each experiment, and what to say below them."""
    from czsl_bench.launch.memory import PROCESS_BYTES
    from czsl_bench.sweeps.banking import bytes_to_bank, wanted_banks
    from czsl_bench.sweeps.runner import dry_run_requests

    requests, rows = dry_run_requests(plan, resource_options), list[tuple[object, ...]]()
    for planned in plan.experiments:
        experiment, pending = planned.experiment, planned.pending()
        epochs = (
            experiment.settings.train.epochs
            if experiment.run.marks.trained and not planned.experiment.is_rescored
            else 0
        )
        memory = size(resource_options.processes * (PROCESS_BYTES + planned.memory_estimate.memory)) if pending else ""
        rows.append((experiment.title, experiment.settings.preset or "", epochs, some(pending) or "none", memory))
    if not requests:
        return rows, ""
    trials = Counter((request.cores, request.gpus) for planned, request in requests for _ in planned.pending())
    lines = [
        f"{count(number, 'trial')}, each on {count(cores, 'core')} and {gpus:g} GPUs."
        for (cores, gpus), number in trials.items()
    ]
    bank = bytes_to_bank(wanted_banks(planned.experiment for planned, _ in requests))
    return rows, "\n".join(
        ["", *lines, f"The feature bank needs {size(bank)} more in {plan.paths.cache}.", *_on_blocks(plan), ""]
    )


def _on_blocks(plan: "Plan") -> Iterator[str]:
    from czsl_bench.features.inputs import first_block

    for experiment in (
        planned.experiment for planned in plan.experiments if planned.pending() and not planned.experiment.is_rescored
    ):
        protocol, needs = experiment.settings.protocol, experiment.model_spec.needs
        extractor, parts = plan.workspace.extractor(protocol), experiment.dataset.split.rows
        if (first := first_block(needs, extractor.depth)) and not experiment.model_spec.banked_block:
            views = 1 if protocol.views == "fresh" else max(protocol.views, 1)
            images = views * len(parts("train")) + len(parts("val")) + len(parts("test"))
            yield (
                f"For {experiment.title}, train.bank_blocks = true would save {first} of the {extractor.depth} image "
                f"blocks in every pass, and take {size(2 * images * math.prod(extractor.shapes['tokens']))} "
                f"with {count(views, 'view')}."
            )
