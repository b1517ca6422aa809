"""The command run."""

import sys
from typing import Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import UserError, pluralize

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
@click.option("--dry-run", is_flag=True, help="Only list what would be trained, and what it needs.")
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

    from czsl_bench.console import say
    from czsl_bench.launch.process import refuse_launcher
    from czsl_bench.launch.resources import ResourceOptions
    from czsl_bench.reporting import terminal
    from czsl_bench.reporting.layout.builder import Layout
    from czsl_bench.reporting.leaderboard import Leaderboard
    from czsl_bench.reporting.tables import Style
    from czsl_bench.sweeps.dry_run import DryRun
    from czsl_bench.sweeps.progress import ProgressDisplay
    from czsl_bench.sweeps.runner import run_sweep, sweep_plan

    refuse_launcher("run")
    resource_options = ResourceOptions(
        spec["processes"], cpus_per_trial, gpus_per_trial, address, stall_timeout, no_ray
    )
    with sweep_plan(resource_options, **spec) as plan, ProgressDisplay() as display:
        preview = DryRun.of(plan, resource_options) if dry_run else None
        unfinished = [] if dry_run else run_sweep(plan, resource_options, display, trackers)
    if preview:
        preview.show()
    elif any(len(planned.pending()) < len(planned.folders) for planned in plan.experiments):
        board = Leaderboard.read(plan.paths.runs, identities=plan.identities())
        terminal.show(Layout(board, Style(purpose="terminal")).tables(), Console())
    if unfinished:
        say(
            f"Error: {pluralize(len(unfinished), 'seed')} failed: {'; '.join(unfinished[:8])}. "
            "The same command tries them again."
        )
    if plan.refused:
        raise UserError("\n".join(plan.refused))
    sys.exit(1 if unfinished else 0)
