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
    """Separated by commas, unless the whole is a path that exists."""
    parts = [part for value in values for part in ([value] if os.path.exists(value) else value.split(","))]
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def names(flag: str, destination: str, metavar: str, help: str) -> Any:
    return click.option(flag, destination, multiple=True, callback=_names, metavar=metavar, help=help)


def require_used(overrides: dict[str, Any], used: Sequence[str]) -> None:
    """`used` are the starts of the keys that act on this command, alone or under `methods.NAME`."""
    from czsl_bench.config.precedence import Source

    if ignored := Source("--set", overrides).outside(used):
        command, taken = (
            click.get_current_context().command.name,
            [f"{key}*" if key.endswith(".") else key for key in used],
        )
        raise UserError(f"`{command}` would ignore --set {ignored[0]}. It takes only: {', '.join(taken)}.")


def settings(*used: str) -> Any:
    def parsed(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
        if not values:
            return {}
        from czsl_bench.config.precedence import parse_assignments

        require_used(overrides := parse_assignments(values), used)
        return overrides

    help = "Change a path, such as paths.runs" if used == PATHS else "Change a setting"
    return click.option(
        "--set", "overrides", multiple=True, callback=parsed, metavar="KEY=VALUE", help=f"{help}; repeatable."
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
trust_source = click.option(
    "--trust-source", is_flag=True, help="Run the source that the run has kept, without asking."
)
one_dataset = click.option("--dataset", metavar="D", help="Look only at runs on this dataset.")


MAX_SEEDS = 10_000
method = names("--method", "methods", "M[,M...|all]", "Names, or paths of .py files or folders.")
dataset = names("--dataset", "datasets", "D[,D...]", "Names, folders in the standard layout, or labels CSVs.")
suite = click.option(
    "--suite",
    type=click.Path(path_type=Path),
    metavar="NAME|FILE",
    help="A built-in suite, or a file that names methods, datasets, seeds and variants.",
)
seeds = click.option("--seeds", type=click.IntRange(1, MAX_SEEDS), metavar="N", help="Seeds 0 to N - 1.  [default: 3]")
processes = click.option("--processes", type=click.IntRange(1), default=1, metavar="P", help="Devices for one seed.")
name = click.option("--name", metavar="NAME", help="A name for the experiment, which later commands take as RUN.")
tuned = click.option("--tuned", is_flag=True, help="Use the settings that `tune` chose.")


def _installed(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        found = importlib.util.find_spec(name)
        if not (found and found.origin):  # a mere folder of that name has no origin
            raise UserError(f"--tracker {name} needs its extra. In a clone of czsl-bench: pip install '.[{name}]'")
    return tuple(dict.fromkeys(names))


trackers = click.option(
    "--tracker",
    "trackers",
    type=click.Choice(["tensorboard", "wandb"], case_sensitive=False),
    multiple=True,
    callback=_installed,
    help="Send settings and curves there; repeatable.",
)


def hardware(command: Callable[..., None]) -> Any:
    command = click.option("--address", metavar="A", help="Join the Ray cluster at HOST:PORT, or 'auto'.")(command)
    gpus = "0, a fraction, or P.  [default: P, if there are GPUs]"
    command = click.option("--gpus-per-trial", type=click.FloatRange(0), metavar="G", help=gpus)(command)
    cpus = "[default: P; with GPUs, their share of the cores]"
    return click.option("--cpus-per-trial", type=click.IntRange(1), metavar="C", help=cpus)(command)


def accepts_source(without_asking: bool) -> Callable[["Plugin"], bool]:
    def ask(plugin: "Plugin") -> bool:
        where = printable(str(plugin.copied_from or plugin.home))
        question = (
            f"This run needs {where}, which you have not trained or accepted on this machine.\n"
            "It is code, and runs with your rights. Run it?"
        )
        with suppress(click.Abort):  # there is no answer, as in a script
            return without_asking or click.confirm(question, err=True)
        click.echo(err=True)
        return False

    return ask


def paths(overrides: dict[str, Any]) -> "Paths":
    from czsl_bench.config.precedence import UserSettings

    return UserSettings.load(overrides).paths


def dataset_name(wanted: str | None) -> str | None:
    """Runs go by their dataset's name, which users may also give as its path."""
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
    help="Try each combination of values; repeatable.",
)
