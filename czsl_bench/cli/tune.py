"""The command tune."""

from typing import Any

import click

from czsl_bench.cli import options
from czsl_bench.cli.run import stall_timeout
from czsl_bench.errors import UserError


@click.command()
@options.method
@options.dataset
@click.option(
    "--trials",
    type=click.IntRange(1, options.MAX_SEEDS),
    default=20,
    show_default=True,
    help="The number of trials for each method.",
)
@click.option(
    "--epochs", type=click.IntRange(1), help="The most epochs that a trial trains.  [default: the method's own]"
)
@options.hardware
@stall_timeout
@options.trackers
@options.settings(*options.TRAINING, "space.")
def tune(
    methods: list[str],
    datasets: list[str],
    trials: int,
    epochs: int | None,
    trackers: tuple[str, ...],
    overrides: dict[str, Any],
    **resource_options: Any,
) -> None:
    """Search each method's settings on val, and save the best ones."""
    from czsl_bench.console import say
    from czsl_bench.launch.process import refuse_launcher, require_linux
    from czsl_bench.launch.resources import ResourceOptions
    from czsl_bench.sweeps.progress import ProgressDisplay
    from czsl_bench.sweeps.runner import sweep_plan
    from czsl_bench.sweeps.tuning import as_settings, run_searches

    require_linux("`tune` needs Ray, so it")
    refuse_launcher("tune")
    if epochs:
        overrides["train.epochs"] = epochs
    resources = ResourceOptions(**resource_options)
    found = []
    with (
        sweep_plan(resources, methods=methods, datasets=datasets, overrides=overrides, trains_parents=False) as plan,
        ProgressDisplay() as display,
    ):
        for planned, tuning, path in run_searches(plan, resources, trials, display, trackers):
            say(
                f"{planned.experiment.title}: the best val AUC is {tuning.val_auc:.1f}. "
                f"Saved with every trial in {path}, for `run --tuned`."
            )
            found.append((planned.experiment, tuning))
    click.echo(as_settings(found), nl=False)
    if plan.refused:
        raise UserError("\n".join(plan.refused))
