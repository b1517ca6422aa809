"""The command inspect, which draws what trained models predict."""

import os
from pathlib import Path
from typing import Any

import click

from czsl_bench.cli import options, outputs
from czsl_bench.errors import UserError


@click.command()
@click.argument("runs", metavar="RUN[,RUN...]")
@options.one_dataset
@click.option("--seed", type=click.IntRange(0), help="The seed to use.  [default: the first]")
@options.moved_data
@options.method_file
@options.trust_source
@click.option(
    "--output",
    type=options.FILE,
    default="inspect.png",
    show_default=True,
    help="The .png, .svg or .pdf file to write.",
)
@click.option(
    "--count", type=click.IntRange(1, 32), default=4, show_default=True, help="The number of images or pairs to show."
)
@click.option(
    "--show",
    type=click.Choice(["pictures", "predictions", "retrieval", "embedding"], False),
    default="pictures",
    help="What to draw. `pictures` means those that the method itself offers.  [default: pictures]",
)
@click.option(
    "--draw", type=int, default=0, help="The seed for choosing the images. Another number shows other images."
)
@outputs.force
@options.settings(*options.PATHS)
def inspect(
    runs: str,
    dataset: str | None,
    seed: int | None,
    data: str | None,
    method_file: str | None,
    trust_source: bool,
    output: Path,
    count: int,
    show: str,
    draw: int,
    force: bool,
    overrides: dict[str, Any],
) -> None:
    """Draw predictions, retrieved images, or a t-SNE plot.

    RUN is the name, the id or the folder of an experiment, or a pack. With several of them, `--show predictions` puts
    their answers under the same photos.
    """
    from czsl_bench.records.run_argument import select
    from czsl_bench.reporting.installed_cards import Cards

    wanted = [runs] if os.path.exists(runs) else [name.strip() for name in runs.split(",")]
    if method_file and len(wanted) > 1:
        raise UserError("--method-file is the source of one method, so it goes with one RUN.")
    outputs.require_replaceable(output, "picture", force)
    paths = options.paths(overrides)
    cards = Cards()
    seeds = []
    for name in wanted:
        file, record = select(paths.runs, name, options.dataset_name(dataset), seed, trained=True).finished()[0]
        title = cards.title(record.method)
        seeds.append((title if name == record.method else f"{title} ({Path(name).name})", file, record))
    from czsl_bench.experiments.workspace import Workspace
    from czsl_bench.inference.inspection import inspected
    from czsl_bench.inference.restore import RestoreOptions
    from czsl_bench.plotting import plain_text, save_figure

    restore_options = RestoreOptions(data, method_file, options.accepts_source(trust_source))
    with plain_text():
        save_figure(inspected(seeds, show, count, draw, restore_options, Workspace(paths)), output)
    click.echo(output)
