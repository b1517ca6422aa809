"""table, compare, evaluate and import."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import UserError, printable

if TYPE_CHECKING:
    from czsl_bench.reporting.leaderboard import Leaderboard

_SUFFIXES = {".txt": "terminal", ".md": "markdown", ".csv": "csv", ".json": "json", ".tex": "latex", ".html": "html"}
_datasets = options.names("--dataset", "datasets", "D[,D...]", "Look only at runs on these datasets, in this order.")


def _board(overrides: dict[str, Any], datasets: list[str], methods: list[str]) -> "Leaderboard":
    from czsl_bench.console import say
    from czsl_bench.reporting.leaderboard import Leaderboard

    names = [str(options.dataset_name(dataset)) for dataset in datasets]
    board = Leaderboard.read(options.paths(overrides).runs, names, methods)
    for problem in board.problems:
        say(f"Warning: {problem}", "yellow")
    return board


@click.command()
@_datasets
@options.names("--method", "methods", "M[,M...]", "Show only these methods, variants or ids, in this order.")
@click.option(
    "--layout",
    type=click.Choice(["ranking", "paper"], False),
    default="ranking",
    show_default=True,
    help="A table for each ranking, or one with the datasets side by side.",
)
@click.option("--format", "kind", type=click.Choice(list(_SUFFIXES.values()), False), help="[default: by --output]")
@click.option("--output", type=options.FILE, help="Write to this file.")
@options.names("--columns", "columns", "C[,C...]", "Such as val_auc@1,hm,hm_at_val_bias,train.lr,params,time.")
@click.option("--published", is_flag=True, help="Add the published figures, unranked, and our means less those.")
@click.option("--std/--no-std", default=True, help="Show or hide the ± standard deviation.")
@click.option(
    "--highlight",
    type=click.Choice(["ties", "top2", "none"], False),
    default="ties",
    show_default=True,
    help="Bold for the best and all that are within noise of it; or for the best, with the second underlined.",
)
@click.option("--mean-rank", is_flag=True, help="Add each row's mean rank over the figures shown.")
@click.option("--plot", type=options.FILE, help="Also draw the seeds and curves, as .png, .svg or .pdf.")
@options.settings(*options.PATHS)
def table(
    datasets: list[str],
    methods: list[str],
    kind: str | None,
    output: Path | None,
    plot: Path | None,
    overrides: dict[str, Any],
    **styling: Any,
) -> None:
    """Print the leaderboards: mean ± standard deviation over seeds."""
    from rich.console import Console

    from czsl_bench.files import write_atomically
    from czsl_bench.reporting import render, terminal
    from czsl_bench.reporting.layout.builder import Layout
    from czsl_bench.reporting.tables import Style

    board, style = _board(overrides, datasets, methods), Style(**styling)
    kind = kind or _SUFFIXES.get(output.suffix.lower() if output else "", "terminal")
    if output:
        write_atomically(output, render.render(board, kind, style))
    elif kind == "terminal" and Console().is_terminal:
        terminal.show(Layout(board, style).tables(), Console())
    else:
        click.echo(render.render(board, kind, style), nl=False)
    if plot:
        from czsl_bench.reporting.report.plots import save_overview

        save_overview(board, plot)


@click.command()
@click.argument("first", metavar="A")
@click.argument("others", metavar="B...", nargs=-1, required=True)
@_datasets
@options.names(
    "--metric", "metrics", "M[,M...]", "auc, auc_exact or hm, with @1, @3 or @5.  [default: AUC at the dataset's k]"
)
@click.option(
    "--size",
    type=click.FloatRange(0, 100, min_open=True),
    metavar="POINTS",
    help="Say how many seeds would settle a true difference of this size.  [default: the one found]",
)
@options.as_json
@options.settings(*options.PATHS)
def compare(
    first: str,
    others: tuple[str, ...],
    datasets: list[str],
    metrics: list[str],
    size: float | None,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Say whether A is really better than B on test.

    Each is a method, a variant, a row's id or a run folder. B can be several, or 'all'.
    """
    from czsl_bench.console import say
    from czsl_bench.reporting import comparison

    metrics = [metric.lower().removeprefix("test_") for metric in metrics]
    board = _board(overrides, datasets, [])
    found = comparison.compare(board, first, others, metrics, size)
    if left_out := comparison.left_out(board, first, others, found):
        say(f"Left out: {'; '.join(left_out)}. To compare two protocols, give the rows' ids.", "yellow")
    if as_json:
        click.echo(json.dumps([each.as_dict() for each in found], indent=1))
    else:
        click.echo("\n\n".join("\n".join(map(printable, each.lines())) for each in found))


@click.command()
@click.argument("file", type=options.FILE, metavar="FILE.npz")
@click.option("--val", type=options.FILE, help="Val scores, to add the figures at the bias that they choose.")
@options.as_json
def evaluate(file: Path, val: Path | None, as_json: bool) -> None:
    """Evaluate scores made by any program."""
    from czsl_bench.console import print_table, say
    from czsl_bench.evaluation import metrics
    from czsl_bench.evaluation.scorefile import ScoreFile
    from czsl_bench.evaluation.summary import KS

    summaries = {path: ScoreFile.load(path).summary() for path in (file, val) if path}
    figures = metrics.metrics(summaries[file]) | (metrics.at_val_bias(summaries[val], summaries[file]) if val else {})
    for path, summary in summaries.items():
        if effect := metrics.margin_effect(summary):
            say(f"Warning: in {path}, {metrics.margin_warning(effect)}", "yellow")
    if as_json:
        click.echo(json.dumps(figures, indent=1))
        return
    for names in (metrics.NAMES, metrics.VAL_BIAS_NAMES) if val else (metrics.NAMES,):
        print_table(["k", *names], [(k, *(f"{figures[f'{name}@{k}']:.2f}" for name in names)) for k in KS])


@click.command("import")
@click.argument("name")
@click.option("--dataset", required=True, metavar="D", help="The dataset that was scored.")
@click.option("--val", required=True, type=options.FILE, help="The val scores, as .npz.")
@click.option("--test", required=True, type=options.FILE, help="The test scores, as .npz.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--heldout-names", is_flag=True, help="The program trained with the names of the held-out pairs.")
@click.option(
    "--world",
    type=click.Choice(["closed", "open"], False),
    help="Whose candidates count.  [default: open if the files score every pair]",
)
@options.settings(*options.PATHS)
def import_(
    name: str,
    dataset: str,
    val: Path,
    test: Path,
    seed: int,
    heldout_names: bool,
    world: str | None,
    overrides: dict[str, Any],
) -> None:
    """Put another program's scores in the table, as a marked row."""
    from czsl_bench.inference.import_scores import import_scores
    from czsl_bench.sweeps.workspace import Workspace

    if not name.strip():
        raise UserError("The row needs a name.")
    workspace = Workspace(options.paths(overrides))
    record = import_scores(name, dataset, {"val": val, "test": test}, seed, heldout_names, workspace, world)
    figure = f"test AUC@{record.k} {record.metrics.test[f'auc@{record.k}']:.1f}"
    click.echo(printable(f"{name}, seed {seed}, {record.settings.protocol.world} world: {figure}"))


COMMANDS = [table, compare, evaluate, import_]
