"""The command train, which trains one seed in this process."""

import bdb
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import UserError, suggestion

if TYPE_CHECKING:
    from czsl_bench.records.formats import Record


@click.command()
@options.names("--method", "methods", "M", "The method: its name, or the path of a .py file or a folder.")
@options.names("--dataset", "datasets", "D", "The dataset: its name, a labels CSV, or a folder in the standard layout.")
@click.option(
    "--seed", type=click.IntRange(0, options.MAX_SEEDS - 1), default=0, metavar="N", help="The seed.  [default: 0]"
)
@options.suite
@click.option("--variant", metavar="V", help="The variant of the suite to train.")
@options.name
@options.tuned
@options.trackers
@click.option("--cpu", is_flag=True, help="Train on the CPU, even if there is a GPU.")
@click.option(
    "--threads",
    type=click.IntRange(1),
    metavar="T",
    help="The CPU threads of each process.  [default: 1; with a GPU, 8]",
)
@click.option("--show-test", is_flag=True, help="Also print the test metrics. Never choose a setting by them.")
@options.settings(*options.TRAINING)
def train(
    seed: int,
    variant: str | None,
    trackers: tuple[str, ...],
    cpu: bool,
    threads: int | None,
    show_test: bool,
    **arguments: Any,
) -> None:
    """Train one seed in this process, so that a debugger works.

    It also runs under `accelerate launch -m czsl_bench train ...` and `torchrun -m czsl_bench train ...`.
    """
    from czsl_bench.config.precedence import Source
    from czsl_bench.console import say
    from czsl_bench.launch import gpus
    from czsl_bench.launch.external import ExternalLaunch
    from czsl_bench.records.formats import Record
    from czsl_bench.records.io import read_run
    from czsl_bench.sweeps.in_process import InProcessSeed
    from czsl_bench.sweeps.naming import write_names
    from czsl_bench.sweeps.plan import Plan
    from czsl_bench.sweeps.suites import make_sweep_spec

    launch = ExternalLaunch.of_this_process()
    if launch.index:
        logging.getLogger("czsl_bench").setLevel(logging.ERROR)  # only the first rank prints messages
    spec = make_sweep_spec(seeds=seed + 1, processes=launch.processes, rescore=False, **arguments)
    spec = replace(
        spec, config=spec.config.including(Source("The launcher's options", launch.settings)), only_seeds=[seed]
    )
    if variant is not None:
        if variant not in spec.variants:
            hint = suggestion(variant, spec.variants) if spec.variants else "Give a --suite that has variants."
            raise UserError(f"There is no variant '{variant}'. {hint}")
        spec = replace(spec, only_variant=variant)
    resources = launch.resources(threads, cpu)
    try:
        with gpus.hidden(not resources.gpus):
            plan = Plan(spec)
            training = InProcessSeed(plan, seed, launch, resources)
            if launch.index == 0:
                write_names(plan)
            folder = training.train(trackers)
    except bdb.BdbQuit:
        raise click.exceptions.Exit(1) from None
    if launch.index == 0:
        record = read_run(Record, folder.result)
        for note in record.notes:
            say(note)
        say(f"The record is in {folder.path}" + (f". The chosen epoch is {record.epoch}." if record.epoch else ""))
        _print_metrics(record, ("val", "test") if show_test else ("val",))


def _print_metrics(record: "Record", splits: tuple[str, ...]) -> None:
    from czsl_bench.console import print_table
    from czsl_bench.evaluation.summary import KS
    from czsl_bench.reporting.columns import Column

    headline = record.headline_metric
    keys = [*(headline.key("auc", k) for k in KS), *map(headline.key, ("seen", "unseen", "hm"))]
    columns = [Column.named(key, headline.k, ()) for key in keys]
    headings = [column.heading(with_k=column.name == "auc" or headline.k != 1) for column in columns]
    rows = [(split, *(f"{getattr(record.metrics, split)[key]:.1f}" for key in keys)) for split in splits]
    print_table(["", *headings], rows)
