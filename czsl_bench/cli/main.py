"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import sys

import click

from czsl_bench.cli import data, doctor, inspect, manage, methods, models, paper, results, run, scores, train, tune
from czsl_bench.errors import printable, suggestion
from czsl_bench.launch.encoding import use_utf8_output
from czsl_bench.launch.signals import guarded
from czsl_bench.version import __version__


class Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not args[0].startswith("-"):
            ctx.fail(f"There is no command '{args[0]}'. {suggestion(args[0], self.commands)}")
        return super().resolve_command(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="czsl-bench")
def cli() -> None:
    """Train compositional zero-shot learning methods under one protocol, and compare them.

    \b
    Try: czsl-bench run --method oadis --dataset shapes
    """
    from czsl_bench.console import show_messages

    show_messages()


for module in (run, train, manage, tune, results, paper, scores, methods, data, models, inspect, doctor):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> None:
    def tell(message: str) -> None:
        click.echo("\n".join(map(printable, message.splitlines())), err=True)

    use_utf8_output()
    # Imports make a million objects that never die. Full collections, and those at exit, would go through them all.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    sys.exit(guarded(lambda: cli(prog_name="czsl-bench"), tell))
