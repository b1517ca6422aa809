"""The commands list, new and check."""

import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import UserError

_SETTINGS_OF_CHECK = (
    "method.",
    "preset",
    "authors_protocol",
    "protocol.backbone",
    "train.epochs",
    "train.clip_norm",
    "train.gradient_checkpointing",
)


@click.command("list")
def list_() -> None:
    """List the methods, datasets and suites."""
    from czsl_bench.console import print_table, say
    from czsl_bench.plugins import registry

    def method_row(entry: registry.Entry) -> tuple[str, ...]:
        card = registry.method_card(entry)
        presets = ", ".join(name + ("" if preset.authors else "*") for name, preset in card.presets.items())
        return card.title, presets, entry.origin

    def dataset_row(entry: registry.Entry) -> tuple[str, ...]:
        card = registry.dataset_card(entry)
        return card.title, str(card.k), entry.origin

    for kind, detail, catalogue, describe in (
        ("method", "Presets (* not the authors')", registry.methods(), method_row),
        ("dataset", "k", registry.datasets(), dataset_row),
    ):
        rows = []
        for name, entries in catalogue.items():
            try:
                rows.append((name, *describe(registry.only(entries, kind))))
            except UserError as error:
                rows.append((name, "cannot be used", "", entries[-1].origin))
                say(f"Warning: {error}", "yellow")
        print_table([kind.title(), "Title", detail, "From"], rows)
        click.echo()
    click.echo(textwrap.fill(f"Suites: {', '.join(registry.suites())}", 80, break_on_hyphens=False))


@click.command()
@click.argument("name")
def new(name: str) -> None:
    """Write methods/NAME.py, a small working method to start from."""
    from czsl_bench.plugins import registry

    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name) or name == "all":
        raise UserError(f"'{name}' cannot name a method. Start with a letter, and use letters, digits, - and _.")
    path = Path("methods", f"{name}.py")
    if taken := registry.methods().get(name):
        raise UserError(f"There is already a method '{name}' ({taken[0].origin}). Choose another name.")
    class_name = "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", name)).removesuffix("Method")
    path.parent.mkdir(exist_ok=True)
    template = Path(registry.__file__).with_name("template.py").read_text(encoding="utf-8")
    with path.open("x", encoding="utf-8") as file:
        file.write(template.replace("NewMethod", f"{class_name or 'My'}Method"))
    click.echo(f"Wrote {path}. Next:\n  czsl-bench check {name}\n  czsl-bench run --method {name} --dataset shapes")


@click.command()
@click.argument("method", metavar="M")
@click.option("--dataset", metavar="D", help="Give the made-up task this dataset's names, pairs and image ids.")
@click.option(
    "--stall-timeout",
    type=click.FloatRange(0, min_open=True),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Stop a method that finishes no step or check in this time.",
)
@options.settings(*options.PATHS, *_SETTINGS_OF_CHECK)
def check(method: str, dataset: str | None, stall_timeout: float, overrides: dict[str, Any]) -> None:
    """Try a method on a small made-up task, and say what to fix.

    M is the name of a method, or the path of its file or folder.
    """
    from czsl_bench.plugins import registry

    entry = registry.only(registry.method_entries(method), "method")
    from czsl_bench.config.precedence import UserSettings
    from czsl_bench.conformance.checks import CheckResult
    from czsl_bench.conformance.supervised import check_supervised
    from czsl_bench.data import locations
    from czsl_bench.launch import gpus

    faults = []

    def show(result: CheckResult) -> None:
        if result.fault:
            verdict = "FAIL"
        elif result.warning:
            verdict = "warn"
        else:
            verdict = "skip" if result.skipped else "ok"
        click.echo(f"{verdict:4}  {result.name}{' (nothing to train)' if result.skipped else ''}")
        if explanation := result.fault or result.warning:
            click.echo(textwrap.indent(explanation, " " * 6))
        faults.append(result.fault)

    config = UserSettings.load(overrides)
    named = locations.load_dataset(locations.locate(dataset, config.paths))[1] if dataset else None
    with gpus.hidden():
        check_supervised(entry, config, stall_timeout, show, named)
    sys.exit(1 if any(faults) else 0)
