"""The commands evaluate and import, which take the scores of another program."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import UserError, pluralize, printable

if TYPE_CHECKING:
    from czsl_bench.evaluation.summary import Summary

_LONGEST_DECLARED_VALUE = 200
_world = click.option(
    "--world",
    type=click.Choice(["closed", "open"], False),
    help="The world whose candidates count.  [default: from the pairs in the files]",
)


@click.command()
@click.argument("file", type=options.FILE, metavar="FILE.npz")
@click.option("--val", type=options.FILE, help="The val scores. They add the metrics at the bias that is best on val.")
@click.option("--dataset", metavar="D", help="The dataset that was scored. Only its split's candidates then count.")
@_world
@click.option("--all-candidates", is_flag=True, help="Count every pair of the file as a candidate.")
@options.as_json
@options.settings(*options.PATHS)
def evaluate(
    file: Path,
    val: Path | None,
    dataset: str | None,
    world: str | None,
    all_candidates: bool,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Compute the metrics of a score file from any program."""
    from czsl_bench.console import say
    from czsl_bench.evaluation import metrics

    if dataset and all_candidates:
        raise UserError("--dataset chooses the candidates, so it cannot go with --all-candidates. Give one of the two.")
    if world and not dataset:
        raise UserError("--world needs --dataset, which says what the candidates of each world are.")
    if dataset:
        values, summaries = _on_dataset(file, val, dataset, world, overrides)
    else:
        values, summaries = _without_dataset(file, val, all_candidates)
    if val:
        values |= metrics.at_val_bias(summaries[val], summaries[file])
    for path, summary in summaries.items():
        if effect := metrics.margin_effect(summary):
            say(f"Warning: in {path}, {metrics.margin_warning(effect)}", "yellow")
    if as_json:
        click.echo(json.dumps(values, indent=1))
    else:
        _print_metrics(values)


def _without_dataset(
    file: Path, val: Path | None, all_candidates: bool
) -> tuple[dict[str, float], dict[Path, "Summary"]]:
    from czsl_bench.evaluation.scorefile import ScoreFile

    files = {path: ScoreFile.load(path) for path in (file, val) if path}
    for path, scores in files.items():
        if not all_candidates and (doubtful := scores.labelling.doubtful_candidates()):
            raise UserError(
                f"{path} has {pluralize(doubtful, 'unseen candidate')} without an image. They may be the pairs of "
                "another "
                "split, which the closed world leaves out. Give --dataset to count only this split's candidates, "
                "or --all-candidates to count them all, as the open world does."
            )
    summaries = {path: scores.summary() for path, scores in files.items()}
    values = files[file].labelling.metrics(summaries[file])
    return values, {path: summary.judged(True) for path, summary in summaries.items()}


def _on_dataset(
    file: Path, val: Path | None, name: str, world: str | None, overrides: dict[str, Any]
) -> tuple[dict[str, float], dict[Path, "Summary"]]:
    from czsl_bench.evaluation.matching import MatchedScores, world_of
    from czsl_bench.evaluation.metrics import metrics_on
    from czsl_bench.evaluation.scorefile import ScoreFile
    from czsl_bench.experiments.workspace import Workspace

    _, dataset = Workspace(options.paths(overrides)).dataset(name)
    files = {path: ScoreFile.load(path) for path in (file, val) if path}
    matched = {
        path: MatchedScores(str(path), own.labelling, dataset.split, "val" if path == val else None)
        for path, own in files.items()
    }
    world = world or world_of(matched.values(), if_in_doubt="closed")
    summaries = {
        path: own.summary([files[path].scores], world, own.others(dataset, own.order()))
        for path, own in matched.items()
    }
    values = metrics_on(dataset.split, matched[file].split_name, world, summaries[file], dataset.filtered)
    return values, {path: summary.judged(dataset.filtered) for path, summary in summaries.items()}


def _print_metrics(values: dict[str, float]) -> None:
    from czsl_bench.console import print_table
    from czsl_bench.evaluation.metrics import GROUP_METRICS, METRICS, VAL_BIAS_METRICS
    from czsl_bench.evaluation.summary import KS

    for corner, names, suffix in (
        ("k", METRICS, ""),
        ("filtered, k", METRICS, "_filtered"),
        ("k", VAL_BIAS_METRICS, ""),
    ):
        if all(f"{name}{suffix}@1" in values for name in names):
            rows = [(k, *(f"{values[f'{name}{suffix}@{k}']:.2f}" for name in names)) for k in KS]
            print_table([corner, *names], rows)
    if groups := [name for name in GROUP_METRICS if name in values]:
        print_table(groups, [[f"{values[name]:.2f}" for name in groups]])


def _declared(_: click.Context, __: click.Parameter, assignments: tuple[str, ...]) -> dict[str, str]:
    declared: dict[str, str] = {}
    for assignment in assignments:
        key, _equals, value = assignment.partition("=")
        key, value = key.strip().lower(), " ".join(printable(value).split())
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", key) or not 0 < len(value) <= _LONGEST_DECLARED_VALUE:
            raise UserError(
                f"--describe takes KEY=VALUE, such as backbone=resnet18, not '{assignment[:60]}'. KEY is one word, "
                f"and VALUE has up to {_LONGEST_DECLARED_VALUE} characters."
            )
        if key in declared:
            raise UserError(f"--describe has the key '{key}' twice. Give it once.")
        declared[key] = value
    return dict(sorted(declared.items()))


@click.command("import")
@click.argument("name")
@click.option("--dataset", required=True, metavar="D", help="The dataset that was scored.")
@click.option("--val", required=True, type=options.FILE, help="The val scores, as .npz.")
@click.option("--test", required=True, type=options.FILE, help="The test scores, as .npz.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="The seed that gave these scores.")
@click.option(
    "--heldout-names", is_flag=True, help="Declare that the program trained with the names of the held-out pairs."
)
@click.option(
    "--describe",
    "declared",
    multiple=True,
    callback=_declared,
    metavar="KEY=VALUE",
    help="Declare how the scores were made, such as backbone=resnet18 or selection=val. You can repeat this option.",
)
@_world
@options.settings(*options.PATHS)
def import_(
    name: str,
    dataset: str,
    val: Path,
    test: Path,
    seed: int,
    heldout_names: bool,
    declared: dict[str, str],
    world: str | None,
    overrides: dict[str, Any],
) -> None:
    """Add the scores of another program to the tables.

    NAME is the name under which tables show them. They are marked as imported, and ranked separately.
    """
    from czsl_bench.experiments.workspace import Workspace
    from czsl_bench.inference.import_scores import import_scores

    if not name.strip():
        raise UserError("The experiment needs a name.")
    workspace = Workspace(options.paths(overrides))
    files = {"val": val, "test": test}
    record = import_scores(name, dataset, files, seed, heldout_names, workspace, world, declared)
    headline = record.headline("test")
    click.echo(printable(f"{name}, seed {seed}, {record.settings.protocol.world} world: {headline}"))
