"""The commands pack and verify, with which users share results and check them."""

import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.cli import options, outputs
from czsl_bench.errors import UserError, pluralize, printable

if TYPE_CHECKING:
    from czsl_bench.verification.outcomes import Verdict


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@options.one_dataset
@click.option("--seed", type=click.IntRange(0), help="Pack only this seed. `verify` fails a pack that lacks seeds.")
@click.option("--data", hidden=True, expose_value=False)  # every command that takes a run accepts it
@click.option("--trust-source", is_flag=True, hidden=True, expose_value=False)
@options.method_file
@click.option("--no-weights", is_flag=True, help="Leave out the models and side files, as for a pull request.")
@click.option("--output", required=True, type=options.FILE, help="The .zip file to write.")
@outputs.force
@options.settings(*options.PATHS)
def pack(
    runs: tuple[str, ...],
    dataset: str | None,
    seed: int | None,
    method_file: str | None,
    no_weights: bool,
    output: Path,
    force: bool,
    overrides: dict[str, Any],
) -> None:
    """Put experiments into one zip file, to give to others.

    The file holds their records, weights and source. RUN is the name, the id or the folder of an experiment, and
    METHOD@val means the method's experiment that is best on val. The parent of a second stage or of a rescored
    experiment is packed too.
    """
    from czsl_bench.console import say
    from czsl_bench.inference.packing import with_parents, write_pack
    from czsl_bench.records.run_argument import select
    from czsl_bench.reporting.marks import val_rank_remark
    from czsl_bench.reporting.pack_readme import pack_readme

    outputs.require_replaceable(output, "pack", force)
    if method_file and len(runs) > 1:
        raise UserError("--method-file names the code of one method, so give one RUN with it.")
    folder = options.paths(overrides).runs
    name = options.dataset_name(dataset)
    experiments = with_parents([select(folder, run, name, seed, trained=True, by_val=True) for run in runs])
    results = [result for each in experiments if not each.is_parent for result in each.results]
    parents = [result for each in experiments if each.is_parent for result in each.results]
    readme = pack_readme(results, output.name, parents, weights=not no_weights)
    write_pack(experiments, method_file, output, readme, weights=not no_weights)
    for experiment in experiments:
        first = experiment.results[0]
        if experiment.is_parent:
            say(f"The pack also holds the parent {first.method} {first.identity}.")
        elif standing := val_rank_remark(first):
            say(f"The pack holds {first.method} {first.identity}, which {standing}.")
        if len(experiment.seeds) < len(experiment.finished) or (first.missing and not experiment.is_parent):
            say(f"Warning: the pack lacks some seeds of {first.method}, so `verify` will fail it.", "yellow")
    click.echo(output)


@click.command()
@click.argument("wanted", metavar="PACK_OR_RUN")
@options.one_dataset
@click.option(
    "--data",
    multiple=True,
    metavar="D",
    help="Also score this dataset again with the weights. You can repeat this option.",
)
@click.option(
    "--backbone", metavar="NAME", help="Your copy of the backbone, such as hf:FOLDER, if the author had it in a folder."
)
@options.trust_source
@options.as_json
@options.settings(*options.PATHS)
def verify(
    wanted: str,
    dataset: str | None,
    data: tuple[str, ...],
    backbone: str | None,
    trust_source: bool,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Check that a pack or an experiment holds what it claims.

    The exit status is 0 if it passes, and 1 if it fails. Without --data, none of the method's code runs.
    """
    from czsl_bench.console import stdout_to_stderr
    from czsl_bench.verification import verifying

    if backbone and not data:
        raise UserError("--backbone is used only to compute the scores again, so give --data too.")
    paths = options.paths(overrides)
    accepts = options.accepts_source(trust_source)
    with stdout_to_stderr():  # the method's code may print
        verdict = verifying.verify(wanted, paths, options.dataset_name(dataset), data, accepts, backbone)
    if as_json:
        click.echo(json.dumps(verdict.as_dict(), indent=1))
    else:
        _print_verdict(verdict)
    if not verdict.passed:
        raise SystemExit(1)


def _print_verdict(verdict: "Verdict") -> None:
    from czsl_bench.records.result_set import title
    from czsl_bench.verification.outcomes import LIMITS

    sections = [(verdict.subject, verdict.checks)] if verdict.checks else []
    sections += [(f"{title(each.run)}, experiment {each.identity}", each.checks) for each in verdict.experiments]
    for heading, checks in sections:
        click.echo(printable(heading))
        for check in checks:
            status = click.style("FAILED     ", "red") if check.status == "failed" else f"{check.status:11}"
            click.echo(f"  {status}  {check.name:9}  {printable(check.detail)}")
        click.echo()
    click.echo(textwrap.fill(LIMITS, 80))
    statuses: list[str] = [check.status for check in verdict.all_checks]
    passed, failed, unchecked = map(statuses.count, ("passed", "failed", "not checked"))
    outcome = "PASSED" if verdict.passed else "FAILED"
    click.echo(f"\n{outcome}: {pluralize(passed, 'check')} passed, {failed} failed, and {unchecked} could not be made.")
