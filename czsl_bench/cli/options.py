"""Options that several commands share."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from czsl_bench.errors import UserError, printable

if TYPE_CHECKING:
    from czsl_bench.config.settings import Paths
    from czsl_bench.plugins.plugin import Plugin

FILE = click.Path(dir_okay=False, path_type=Path)
PATHS = ("paths.",)
RECORDED = (*PATHS, "protocol.", "train.", "method.")
TRAINING = (*RECORDED, "preset", "authors_protocol")


def _names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Splits each value at its commas, unless the whole value is a path that exists."""
    parts = [part for value in values for part in ([value] if os.path.exists(value) else value.split(","))]
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def names(flag: str, destination: str, metavar: str, help: str) -> Any:
    """Returns an option that takes a list of names, separated by commas or given one by one."""
    return click.option(flag, destination, multiple=True, callback=_names, metavar=metavar, help=help)


def require_used(overrides: dict[str, Any], used: Sequence[str]) -> None:
    """Refuses a --set that the command would ignore.

    `used` has the prefixes of the keys that the command uses, alone or under `methods.NAME`.
    """
    from czsl_bench.config.precedence import Source

    if ignored := Source("--set", overrides).outside(used):
        command = click.get_current_context().command.name
        taken = [f"{key}*" if key.endswith(".") else key for key in used]
        raise UserError(f"`{command}` would ignore --set {ignored[0]}. It takes only: {', '.join(taken)}.")


def settings(*used: str) -> Any:
    """Returns the option --set, which accepts only keys with these prefixes."""

    def parsed(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
        if not values:
            return {}
        from czsl_bench.config.precedence import parse_assignments

        overrides = parse_assignments(values)
        require_used(overrides, used)
        return overrides

    help = "Change a path, such as paths.runs" if used == PATHS else "Change a setting"
    return click.option(
        "--set",
        "overrides",
        multiple=True,
        callback=parsed,
        metavar="KEY=VALUE",
        help=f"{help}. You can repeat this option.",
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
trust_source = click.option("--trust-source", is_flag=True, help="Run the method's stored source without asking.")
one_dataset = click.option("--dataset", metavar="D", help="Look only at experiments on this dataset.")
moved_data = click.option("--data", metavar="D", help="The name or path of the dataset, if it has moved.")
method_file = click.option(
    "--method-file", metavar="PATH", help="The method's file or folder, if the experiment has no copy of it."
)


MAX_SEEDS = 10_000
method = names("--method", "methods", "M[,M...|all]", "The methods: their names, or the paths of .py files or folders.")
dataset = names(
    "--dataset", "datasets", "D[,D...]", "The datasets: their names, labels CSVs, or folders in the standard layout."
)
suite = click.option(
    "--suite",
    type=click.Path(path_type=Path),
    metavar="NAME|FILE",
    help="The name of a suite, or a TOML file that lists methods, datasets, seeds and variants.",
)
seeds = click.option(
    "--seeds", type=click.IntRange(1, MAX_SEEDS), metavar="N", help="Use the seeds 0 to N - 1.  [default: 3]"
)
processes = click.option(
    "--processes", type=click.IntRange(1), default=1, metavar="P", help="Train each seed on P devices.  [default: 1]"
)
name = click.option("--name", metavar="NAME", help="Give the experiment a name, which later commands accept as RUN.")
tuned = click.option("--tuned", is_flag=True, help="Use the settings that `tune` chose.")


def _installed(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        found = importlib.util.find_spec(name)
        if not (found and found.origin):  # a folder of that name is found too, but has no origin
            raise UserError(f"--tracker {name} needs its extra. In a clone of czsl-bench: pip install '.[{name}]'")
    return tuple(dict.fromkeys(names))


trackers = click.option(
    "--tracker",
    "trackers",
    type=click.Choice(["tensorboard", "wandb"], case_sensitive=False),
    multiple=True,
    callback=_installed,
    help="Send the settings and the curves to this tracker. You can repeat this option.",
)


def hardware(command: Callable[..., None]) -> Any:
    """Adds the options that say where a seed runs, and with which resources."""
    command = click.option("--address", metavar="A", help="Join the Ray cluster at HOST:PORT, or 'auto'.")(command)
    gpus = "The GPUs for one seed: 0, a fraction, or P.  [default: as much as the seed needs]"
    command = click.option("--gpus-per-trial", type=click.FloatRange(0), metavar="G", help=gpus)(command)
    cpus = "The CPU cores for one seed.  [default: P; with GPUs, their share of the cores]"
    return click.option("--cpus-per-trial", type=click.IntRange(1), metavar="C", help=cpus)(command)


def accepts_source(without_asking: bool) -> Callable[["Plugin"], bool]:
    """Returns a function that asks the user whether a stored method's code may run."""

    def ask(plugin: "Plugin") -> bool:
        where = printable(str(plugin.copied_from or plugin.home))
        question = (
            f"This experiment needs {where}, which you have not trained or accepted on this machine.\n"
            "It is code, and runs with your rights. Run it?"
        )
        with suppress(click.Abort):  # there is no answer, as in a script
            return without_asking or click.confirm(question, err=True)
        click.echo(err=True)
        return False

    return ask


def paths(overrides: dict[str, Any]) -> "Paths":
    """Returns the folders from bench.toml and --set."""
    from czsl_bench.config.precedence import UserSettings

    return UserSettings.load(overrides).paths


def dataset_name(wanted: str | None) -> str | None:
    """Returns the name under which a dataset's experiments are stored. The user may also give the dataset's path."""
    if wanted is None:
        return None
    from czsl_bench.data.locations import name_of

    return name_of(wanted)


rescore = click.option(
    "--rescore/--no-rescore", default=None, help="Also score each seed's model in the other world, as a new experiment."
)


def _axes(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, list[Any]]:
    from czsl_bench.config.precedence import parse_alternatives

    axes = dict(parse_alternatives(each, "--grid") for each in given)
    if len(axes) < len(given):
        raise UserError("--grid has one key twice. Give all its values at once, with commas between.")
    return axes


grid = click.option(
    "--grid",
    multiple=True,
    callback=_axes,
    metavar="KEY=A,B",
    help="Try each of these values. If you repeat this option, every combination is tried.",
)
