"""inspect: pictures of what trained models do."""

import os
from pathlib import Path
from typing import Any

import click

from czsl_bench.cli import options, outputs
from czsl_bench.errors import UserError


@click.command()
@click.argument("runs", metavar="RUN[,RUN...]")
@options.one_dataset
@click.option("--seed", type=click.IntRange(0), help="Which seed.  [default: the first]")
@click.option("--data", metavar="D", help="Where the run's dataset is, if it has moved.")
@click.option("--method-file", metavar="PATH", help="The method's file or folder, if the run has no copy of it.")
@options.trust_source
@click.option("--output", type=options.FILE, default="inspect.png", show_default=True, help=".png, .svg or .pdf.")
@click.option("--count", type=click.IntRange(1, 32), default=4, show_default=True, help="Images or pairs to show.")
@click.option(
    "--show",
    type=click.Choice(["pictures", "predictions", "retrieval", "embedding"], False),
    default="pictures",
    help="The method's own pictures, or a picture that any method can give.",
)
@click.option("--draw", type=int, default=0, help="Another number shows other images.")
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
    """Draw predictions, retrieval, t-SNE, or a method's own pictures.

    RUN is a name, an id, a run folder or a pack. With several, `--show predictions` puts their answers under the
    same photos.
    """
    from czsl_bench.records.selection import select
    from czsl_bench.reporting.cards import Cards

    wanted = [runs] if os.path.exists(runs) else [name.strip() for name in runs.split(",")]
    if method_file and len(wanted) > 1:
        raise UserError("--method-file is the source of one method, so it goes with one RUN.")
    outputs.require_replaceable(output, "picture", force)
    paths, cards, seeds = options.paths(overrides), Cards(), []
    for name in wanted:
        file, record = select(paths.runs, name, options.dataset_name(dataset), seed, trained=True).finished()[0]
        title = cards.title(record.method)
        seeds.append((title if name == record.method else f"{title} ({Path(name).name})", file, record))
    from czsl_bench.experiments.workspace import Workspace
    from czsl_bench.inference.inspection import inspected
    from czsl_bench.inference.restore import RestoreOptions
    from czsl_bench.plotting import plain_text, save_figure

    moved = RestoreOptions(data, method_file, options.accepts_source(trust_source))
    with plain_text():
        save_figure(inspected(seeds, show, count, draw, moved, Workspace(paths)), output)
    click.echo(output)
