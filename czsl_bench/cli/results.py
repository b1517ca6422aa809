"""The commands table and compare."""

import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.cli import options, outputs
from czsl_bench.errors import UserError, printable

if TYPE_CHECKING:
    from czsl_bench.reporting.leaderboard import Leaderboard
    from czsl_bench.reporting.tables import Style

_SUFFIXES = {".txt": "terminal", ".md": "markdown", ".csv": "csv", ".json": "json", ".tex": "latex", ".html": "html"}
_datasets = options.names(
    "--dataset", "datasets", "D[,D...]", "Look only at experiments on these datasets, in this order."
)


def _board(
    overrides: dict[str, Any],
    datasets: list[str],
    methods: list[str],
    where: Sequence[str] = (),
    packs: Sequence[Path] = (),
) -> "Leaderboard":
    from czsl_bench.console import say
    from czsl_bench.records.pack_files import opened
    from czsl_bench.records.scanning import without_collection
    from czsl_bench.reporting.leaderboard import Leaderboard

    names = [str(options.dataset_name(dataset)) for dataset in datasets]
    with without_collection():
        folders = [opened(pack) for pack in packs]
        board = Leaderboard.read(options.paths(overrides).runs, names, methods, None, where, folders)
        gc.freeze()  # the records live as long as the command, so the garbage collector can skip them
    for problem in board.problems:
        say(f"Warning: {problem}", "yellow")
    return board


@click.command()
@click.argument("packs", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_datasets
@click.option(
    "--where",
    multiple=True,
    metavar="KEY=VALUE",
    help="Keep the experiments with this setting. You can repeat this option.",
)
@options.names("--method", "methods", "M[,M...]", "Show only these methods, names or ids, in this order.")
@click.option(
    "--layout",
    type=click.Choice(["ranking", "paper"], False),
    default="ranking",
    show_default=True,
    help="Print a table for each ranking, or one table with the datasets side by side.",
)
@click.option(
    "--format",
    "kind",
    type=click.Choice(list(_SUFFIXES.values()), False),
    help="The format of the table.  [default: from the suffix of --output]",
)
@click.option("--output", type=options.FILE, help="Write the table to this file.")
@options.names(
    "--columns", "columns", "C[,C...]", "The columns to show, such as val_auc@1,hm,hm_at_val_bias,train.lr,params,time."
)
@click.option("--published", is_flag=True, help="Add the published results, and the differences from them.")
@options.names(
    "--quote",
    "quoted",
    "M[,M...]|FILE.csv",
    "Add results from papers. They are shown under their source, and not ranked.",
)
@click.option("--quote-heading", default="", metavar="TEXT", help="Put all quoted rows under this one heading.")
@click.option(
    "--label",
    "labelled",
    multiple=True,
    metavar="KEY=TEXT",
    help="Rename a column or an axis. You can repeat this option.",
)
@click.option("--average", is_flag=True, help="Add the mean over the datasets. This implies --layout paper.")
@click.option(
    "--by",
    type=click.Choice(["attr", "obj", "frequency"], False),
    help="Show the test accuracy for each attribute, object or frequency group.",
)
@click.option("--std/--no-std", default=True, help="Show or hide the ± standard deviation.")
@click.option(
    "--highlight",
    type=click.Choice(["ties", "top2", "none"], False),
    default="ties",
    show_default=True,
    help="`ties` makes the best and all within noise of it bold. `top2` marks the best and the second.",
)
@click.option("--mean-rank", is_flag=True, help="Add each row's mean rank over the metrics shown.")
@click.option("--plot", type=options.FILE, help="Also draw the seeds and curves into this .png, .svg or .pdf file.")
@click.option("--x", metavar="KEY", help="Plot val AUC, or the first of --columns, against this setting.")
@click.option("--y", metavar="KEY", help="Together with --x, draw a heat map over this second setting.")
@outputs.force
@options.settings(*options.PATHS)
def table(
    packs: Sequence[Path],
    where: Sequence[str],
    quoted: list[str],
    labelled: Sequence[str],
    by: str | None,
    x: str | None,
    y: str | None,
    datasets: list[str],
    methods: list[str],
    kind: str | None,
    output: Path | None,
    plot: Path | None,
    force: bool,
    overrides: dict[str, Any],
    **styling: Any,
) -> None:
    """Print the results as mean ± standard deviation over seeds.

    The table has the experiments under paths.runs, and those of any PACKS from `czsl-bench pack`.
    """
    from rich.console import Console

    from czsl_bench.files import write_atomically
    from czsl_bench.reporting import render, terminal
    from czsl_bench.reporting.breakdown import breakdowns
    from czsl_bench.reporting.layout.builder import Layout

    if (x and not plot) or (y and not x):
        raise UserError("--x needs a --plot to draw into, and --y needs an --x.")
    if x and y and x == y:
        raise UserError("--x and --y name the same setting. Give two different ones.")
    if output and plot and output.resolve() == plot.resolve():
        raise UserError("--output and --plot name the same file. Give each a file of its own.")
    outputs.require_replaceable(output, "table", force)
    outputs.require_replaceable(plot, "picture", force)
    board = _board(overrides, datasets, methods, where, packs)
    kind = kind or _SUFFIXES.get(output.suffix.lower() if output else "", "terminal")
    style = _style(board, quoted, labelled, styling | {"purpose": "terminal" if kind == "terminal" else "ranking"})
    if by and (kind == "html" or style.layout == "paper" or style.quotes or style.published):
        raise UserError("--by makes tables of its own. Leave out html, --layout, --average, --quote and --published.")
    if not output and kind == "terminal" and Console().is_terminal:
        terminal.show(breakdowns(board, by, style) if by else Layout(board, style).tables(), Console())
    else:
        text = render.render_tables(breakdowns(board, by, style), kind) if by else render.render(board, kind, style)
        if output:
            write_atomically(output, text)
        else:
            click.echo(text, nl=False)
    if plot and x:
        from czsl_bench.reporting.report.sensitivity import save_sensitivity

        save_sensitivity(board, [x, y] if y else [x], style, plot)
    elif plot:
        from czsl_bench.reporting.report.plots import save_overview

        save_overview(board, plot)


def _style(board: "Leaderboard", quoted: list[str], labelled: Sequence[str], styling: dict[str, Any]) -> "Style":
    from czsl_bench.reporting.layout.quoted import matching_quotes
    from czsl_bench.reporting.tables import Style

    labels = {key.strip(): text.strip() for key, _, text in (label.partition("=") for label in labelled)}
    if not all(labels.values()):
        raise UserError("--label takes KEY=TEXT, such as train.lr='Learning rate'.")
    if styling["average"]:
        styling["layout"] = "paper"
    return Style(**styling, quotes=matching_quotes(board, quoted), labels=labels)


@click.command()
@click.argument("first", metavar="A")
@click.argument("others", metavar="B...", nargs=-1, required=True)
@_datasets
@options.names(
    "--metric",
    "metrics",
    "M[,M...]",
    "The metrics, such as auc or hm_exact, with @1, @3 or @5.  [default: AUC at the dataset's k]",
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
    """Say whether A is better than B on test, beyond noise.

    A and B are names, ids or folders of experiments, or packs. You can give several B, or 'all'. A method's name means
    the experiment that you last ran at its defaults, and METHOD@val means its experiment that is best on val.
    """
    from czsl_bench.console import say
    from czsl_bench.records.run_argument import is_pack
    from czsl_bench.reporting import comparison

    metrics = [metric.lower().removeprefix("test_") for metric in metrics]
    packs = [Path(name).expanduser() for name in (first, *others) if is_pack(name)]
    board = _board(overrides, datasets, [], packs=packs)
    found = comparison.compare(board, first, others, metrics, size)
    if left_out := comparison.left_out(board, first, others, found):
        say(f"Left out: {'; '.join(left_out)}. To compare two protocols, give the ids.", "yellow")
    if as_json:
        click.echo(json.dumps([each.as_dict() for each in found], indent=1))
    else:
        click.echo("\n\n".join("\n".join(map(printable, each.lines())) for each in found))
