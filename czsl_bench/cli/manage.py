"""The commands status, reproduce and remove."""

import json
import shutil
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import UserError, format_size, list_names, pluralize, printable

if TYPE_CHECKING:
    from czsl_bench.records.formats import Record
    from czsl_bench.records.status import SeedStatus

_one_seed = click.option("--seed", type=click.IntRange(0), help="Use only this seed.")


@click.command()
@options.method
@options.dataset
@options.seeds
@options.suite
@options.processes
@options.tuned
@options.rescore
@options.grid
@options.as_json
@options.settings(*options.TRAINING)
def status(as_json: bool, suite: Path | None, **spec: Any) -> None:
    """Show which seeds are done, running, failed or missing.

    With a suite, or with methods and datasets, it shows only those experiments, even if they have not started.
    """
    from czsl_bench.console import say
    from czsl_bench.records.status import everything_under, planned_seeds, statuses

    problems: list[str] = []
    if suite or (spec["methods"] and spec["datasets"]):
        from czsl_bench.launch.resources import ResourceOptions
        from czsl_bench.sweeps.runner import sweep_plan

        with sweep_plan(ResourceOptions(), suite=suite, **spec) as plan:
            problems = plan.refused
        found = statuses(planned_seeds((planned.experiment.run, planned.folders) for planned in plan.experiments))
    else:
        from czsl_bench.sweeps.suite_file import method_name

        options.require_used(spec["overrides"], options.PATHS)
        datasets = [options.dataset_name(wanted) for wanted in spec["datasets"]]
        methods = [method_name(wanted) for wanted in spec["methods"]]
        found = statuses(
            (result, seed, folder)
            for result, seed, folder in everything_under(options.paths(spec["overrides"]).runs, problems)
            if (not methods or {"all", result.method} & {*methods, *spec["methods"]})
            and (not datasets or result.run.dataset in datasets)
        )
    for problem in problems:
        say(f"Warning: {problem}")
    if as_json:
        click.echo(json.dumps([asdict(seed) for seed in found], indent=1))
    else:
        _show_statuses(found)


def _show_statuses(found: list["SeedStatus"]) -> None:
    from czsl_bench.console import print_table

    groups: dict[tuple[str, ...], list[int]] = {}
    for seed in found:
        name = f"{seed.method} ({seed.variant})" if seed.variant else seed.method
        state = ": ".join(filter(None, [seed.state, seed.detail]))
        groups.setdefault((seed.dataset, name, seed.id, state), []).append(seed.seed)
    if groups:
        rows = [(*key[:3], list_names(numbers), key[3]) for key, numbers in groups.items()]
        print_table(["Dataset", "Method", "Id", "Seeds", "State"], rows)
    if apart := {seed.id: seed.differences for seed in found if seed.differences}:
        click.echo()
        print_table(["Id", "What sets it apart from the method's other experiments"], apart.items())
        click.echo()
    if named := {seed.id: ", ".join(seed.names) for seed in found if seed.names}:
        if not apart:
            click.echo()
        print_table(["Id", "The names that mean it"], named.items())
        click.echo()
    totals = Counter({"done": 0, "running": 0, "failed": 0, "missing": 0})
    totals.update(seed.state for seed in found)
    click.echo(", ".join(f"{number} {state}" for state, number in totals.items()))


@click.command()
@click.argument("run")
@options.one_dataset
@_one_seed
@options.moved_data
@click.option("--method-file", metavar="PATH", help="Train this code in place of the experiment's own.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the new seeds in this runs folder, so that they can resume.",
)
@options.trust_source
@click.option("--dry-run", is_flag=True, help="Only say what differs from the record. Run none of the method's code.")
@options.as_json
@options.settings(*options.RECORDED)
def reproduce(
    run: str,
    dataset: str | None,
    seed: int | None,
    data: str | None,
    method_file: str | None,
    output: Path | None,
    trust_source: bool,
    dry_run: bool,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Train a finished experiment again, and compare the metrics.

    RUN is the name, the id or the folder of an experiment, or a record or a pack. The original is not changed.
    """
    from czsl_bench.config.precedence import UserSettings
    from czsl_bench.console import say, stdout_to_stderr
    from czsl_bench.launch.process import refuse_launcher
    from czsl_bench.records.result_set import title
    from czsl_bench.records.run_argument import select

    refuse_launcher("reproduce")
    runs = options.paths(overrides).runs
    selection = select(runs, run, options.dataset_name(dataset), seed, trained=True)
    result = selection.result
    if output and (
        output.resolve().is_relative_to(runs.resolve())
        or any(file.resolve().is_relative_to(output.resolve()) for file in result.files)
    ):
        raise UserError(f"{output} would mix the new seeds with the original ones. Give --output a folder of its own.")
    from czsl_bench.records.kept_source import require_trust
    from czsl_bench.sweeps import reproduction

    original = reproduction.Original.of(selection)
    pairs = []
    folder = output or Path(tempfile.mkdtemp(prefix="czsl-reproduce-"))
    try:
        with stdout_to_stderr():
            config = UserSettings.load({**overrides, "paths.runs": str(folder)})
            inputs = reproduction.Inputs(original, config, data, method_file)
            differences = inputs.differences()
            if not dry_run:
                if not method_file:
                    require_trust(inputs.plugin, options.accepts_source(trust_source))
                plan = reproduction.Reproduction(inputs)
                unlike = list_names(key for key in differences if differences[key])
                for record in original.records:
                    say(f"Training {title(record)}, seed {record.seed}, again. What differs: {unlike or 'nothing'}.")
                    pairs.append((record, plan.train(record)))
    finally:
        if not output:
            shutil.rmtree(folder, ignore_errors=True)
    if pairs:
        differences["hardware"] = reproduction.hardware_differences(*pairs[0])
    gaps = {then.seed: reproduction.metric_differences(then, now) for then, now in pairs}
    if as_json:
        seeds = [
            {"seed": then.seed, "then": dict(then.metrics), "now": dict(now.metrics), "difference": gaps[then.seed]}
            for then, now in pairs
        ]
        click.echo(json.dumps({"id": result.run.identity(), "differences": differences, "seeds": seeds}, indent=1))
    else:
        _show_reproduction(differences, pairs, gaps)


def _show_reproduction(
    differences: dict[str, str], pairs: list[tuple["Record", "Record"]], gaps: dict[int, dict[str, float]]
) -> None:
    from czsl_bench.console import print_table

    print_table(["", "Against the record"], [(topic.title(), text or "same") for topic, text in differences.items()])
    if not pairs:
        return
    headline = pairs[0][0].headline_metric
    rows = [
        (
            record.seed if when == "then" else "",
            when,
            record.epoch or "",
            f"{record.metrics.val[headline.key()]:.2f}",
            *(f"{record.metrics.test[headline.key(name)]:.2f}" for name in ("auc", "seen", "unseen", "hm")),
        )
        for pair in pairs
        for when, record in zip(("then", "now"), pair, strict=True)
    ]
    click.echo()
    print_table(["Seed", "", "Epoch", headline.title("val"), headline.title("test"), "Seen", "Unseen", "HM"], rows)
    gap, key, seed = max((abs(gap), key, seed) for seed in gaps for key, gap in gaps[seed].items())
    if gap < 1e-9:
        click.echo(f"\nEvery metric of {pluralize(len(pairs), 'seed')} is the same.")
    else:
        click.echo(f"\nThe metrics differ, by up to {gap:.3g} points ({key} of seed {seed}).")


@click.command()
@click.argument("run")
@options.one_dataset
@_one_seed
@click.option("--yes", "-y", is_flag=True, help="Delete without asking.")
@options.settings(*options.PATHS)
def remove(run: str, dataset: str | None, seed: int | None, yes: bool, overrides: dict[str, Any]) -> None:
    """Delete an experiment with its records and models.

    RUN is the name, the id or the folder of an experiment. The command asks before it deletes anything.
    """
    from czsl_bench.console import say
    from czsl_bench.records.removal import Removal
    from czsl_bench.records.result_set import title
    from czsl_bench.records.run_argument import select

    runs = options.paths(overrides).runs
    selection = select(runs, run, options.dataset_name(dataset), seed)
    if yes and selection.passed_over:
        raise UserError(
            f"'{run}' fits several experiments, and can move between them. So nothing was removed. "
            f"Leave out --yes, or give the id: {selection.result.identity}"
        )
    removal = Removal.of(selection, runs)
    removal.require_idle()
    for path in removal.left:
        say(f"{path} lies behind a link, so it stays.")
    if removal.dependants:
        names = "".join(f"\n  {result.identity}  {title(result.run)}" for result in removal.dependants)
        say(f"These experiments come from its weights. They stay, and are outdated if it is trained again:{names}")
    paths = "\n".join(printable(f"  {path}") for path in removal.paths)
    if not yes:
        say(
            f"{removal.title}: {pluralize(removal.finished_seeds, 'finished seed')}, "
            f"{format_size(removal.bytes)}, in\n{paths}"
        )
        try:
            yes = click.confirm("Delete it for good?", err=True)
        except click.Abort:
            raise UserError("There was no answer, so nothing was removed. In a script, give --yes.") from None
    if not yes:
        say("Nothing was removed.")
        raise click.exceptions.Exit(1)
    removal.carry_out()
    click.echo(f"Removed {printable(removal.title)}:\n{paths}")
