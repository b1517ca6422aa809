"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import signal
import sys
from collections.abc import Callable

import click

from czsl_bench import __version__
from czsl_bench.cli import data, methods, models, results, training
from czsl_bench.errors import UserError, explain_os_error, printable, suggestion

_ENDINGS = signal.SIGINT, signal.SIGTERM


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
    from czsl_bench.cli.display import show_messages

    show_messages()


for module in (training, results, methods, data, models):
    for command in module.COMMANDS:
        cli.add_command(command)


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which libraries catch and go on from."""


def guarded(work: Callable[[], object], tell: Callable[[str], None]) -> int:
    """Turns signals and users' mistakes into a message and an exit status."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        for ending in _ENDINGS:
            signal.signal(ending, signal.SIG_DFL)  # a second one ends us at once
        raise Interrupted

    for ending in _ENDINGS:
        signal.signal(ending, stop)
    try:
        work()
    except (Interrupted, Exception) as error:
        if received:  # whatever the error: Ray's compiled code turns ours into a SystemError
            tell("Stopped. The same command goes on from here.")
            return 128 + received[0]
        if isinstance(error, UserError):
            tell(f"Error: {error}")
        elif isinstance(error, OSError) and (message := explain_os_error(error)):
            tell(f"Error: {message}")
        else:
            raise
        return 2
    return 0


def main() -> None:
    def tell(message: str) -> None:
        click.echo("\n".join(map(printable, message.splitlines())), err=True)

    sys.exit(guarded(lambda: cli(prog_name="czsl-bench"), tell))
