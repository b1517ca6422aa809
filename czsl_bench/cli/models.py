"""The commands rescore, predict and export, which use a trained model."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import cleandoc
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.cli import options, outputs
from czsl_bench.errors import printable

if TYPE_CHECKING:
    from czsl_bench.experiments.workspace import Workspace
    from czsl_bench.inference.restore import RestoreOptions, TrainedRun
    from czsl_bench.records.formats import Record
    from czsl_bench.records.run_argument import Selection
    from czsl_bench.records.seed_folder import SeedFolder


@dataclass(frozen=True)
class SelectedRun:
    """The finished seeds that a RUN argument names, with what is needed to load their models."""

    seeds: list[tuple["SeedFolder", "Record"]]
    restore_options: "RestoreOptions"
    workspace: "Workspace"
    selection: "Selection"

    def first(self) -> "TrainedRun":
        """Returns the trained model of the first seed."""
        from czsl_bench.inference.restore import TrainedRun

        return TrainedRun(*self.seeds[0], self.restore_options, self.workspace)


def takes_a_run(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the argument RUN and its options, and calls the command with a `SelectedRun`."""

    @click.argument("run")
    @options.one_dataset
    @click.option("--seed", type=click.IntRange(0), help="The seed to use.  [default: the first; for rescore, all]")
    @options.moved_data
    @options.method_file
    @options.trust_source
    @options.settings(*options.PATHS)
    @wraps(command)
    def choose(
        run: str,
        dataset: str | None,
        seed: int | None,
        data: str | None,
        method_file: str | None,
        trust_source: bool,
        overrides: dict[str, Any],
        **rest: Any,
    ) -> None:
        from czsl_bench.records.run_argument import select
        from czsl_bench.records.seed_folder import SeedFolder

        paths = options.paths(overrides)
        selection = select(paths.runs, run, options.dataset_name(dataset), seed, trained=True)
        seeds = [(SeedFolder(file.parent), record) for file, record in selection.finished()]
        from czsl_bench.experiments.workspace import Workspace
        from czsl_bench.inference.restore import RestoreOptions

        restore_options = RestoreOptions(data, method_file, options.accepts_source(trust_source))
        command(SelectedRun(seeds, restore_options, Workspace(paths), selection), **rest)

    about_run = "RUN is the name, the id or the folder of an experiment, or a pack."
    choose.__doc__ = f"{cleandoc(command.__doc__ or '')}\n\n{about_run}"
    return choose


@click.command()
@takes_a_run
def rescore(chosen: SelectedRun) -> None:
    """Score a finished experiment in the other world (open or closed).

    The result is stored as a new experiment.
    """
    from czsl_bench.inference.rescore import rescore
    from czsl_bench.sweeps.progress import ProgressDisplay

    with ProgressDisplay() as display:
        for folder, record in chosen.seeds:
            new = rescore(folder, record, chosen.restore_options, chosen.workspace, display.bank)
            headline = new.headline("test")
            click.echo(printable(f"{new.method}, seed {new.seed}, {new.settings.protocol.world} world: {headline}"))


@click.command()
@takes_a_run
@click.argument("images", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--top", type=click.IntRange(1), default=3, show_default=True, help="The number of pairs for each image.")
@click.option(
    "--bias", type=float, help="Add this to the scores of unseen pairs.  [default: the one with the best HM on val]"
)
@options.as_json
def predict(chosen: SelectedRun, images: tuple[Path, ...], top: int, bias: float | None, as_json: bool) -> None:
    """Predict the best pairs for your own images."""
    from czsl_bench.console import print_table
    from czsl_bench.inference.predict import image_files, predict

    files = list(image_files(images))
    trained = chosen.first()
    with trained.prepared() as rank:
        found = list(zip(files, predict(trained, trained.model(rank.device), files, top, bias), strict=True))
    if as_json:
        click.echo(
            json.dumps(
                [{"image": str(file), "pairs": [pair._asdict() for pair in pairs]} for file, pairs in found], indent=1
            )
        )
        return
    rows = [
        ("" if place else file, f"{pair.attr} {pair.obj}", "seen" if pair.seen else "unseen", f"{pair.score:.3f}")
        for file, pairs in found
        for place, pair in enumerate(pairs)
    ]
    print_table(["Image", "Pair", "Kind", "Score"], rows)


@click.command()
@takes_a_run
@click.option(
    "--split",
    "split_name",
    type=click.Choice(["val", "test"]),
    default="test",
    show_default=True,
    help="The split to score.",
)
@click.option("--output", required=True, type=options.FILE, help="The .npz file to write.")
@outputs.force
def export(chosen: SelectedRun, split_name: str, output: Path, force: bool) -> None:
    """Write an experiment's scores to a file that `evaluate` reads."""
    from czsl_bench.inference.export_scores import export_scores
    from czsl_bench.sweeps.progress import ProgressDisplay

    outputs.require_replaceable(output, "score file", force)
    with ProgressDisplay() as display:
        export_scores(chosen.first(), split_name, output, display.bank)
    click.echo(output)
