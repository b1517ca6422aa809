"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import sys

import click

from czsl_bench.cli import (
    data,
    doctor,
    inspect,
    manage,
    methods,
    models,
    packs,
    paper,
    results,
    run,
    scores,
    train,
    tune,
)
from czsl_bench.errors import printable, suggestion
from czsl_bench.launch.encoding import use_utf8_output
from czsl_bench.launch.signals import guarded
from czsl_bench.version import __version__

COMMANDS_BY_JOB = {
    "Set up": (doctor.doctor, methods.list_, data.data),
    "Write a method": (methods.new, methods.check, train.train),
    "Run experiments": (run.run, tune.tune, models.rescore, manage.status, manage.remove, data.cache),
    "Report results": (results.table, results.compare, paper.paper),
    "Use a trained model": (models.predict, inspect.inspect, models.export),
    "Use the scores of another program": (scores.evaluate, scores.import_),
    "Share and check results": (packs.pack, packs.verify, manage.reproduce),
}


class Commands(click.Group):
    """The top command. It lists its commands by job, and suggests one when a name is misspelt."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not args[0].startswith("-"):
            ctx.fail(f"There is no command '{args[0]}'. {suggestion(args[0], self.commands)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))  # the same for every job, so that the descriptions are aligned
        for job, commands in COMMANDS_BY_JOB.items():
            with formatter.section(job):
                rows = [(f"{command.name:{width}}", command.get_short_help_str(limit=100)) for command in commands]
                formatter.write_dl(rows)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="czsl-bench")
def cli() -> None:
    """Train compositional zero-shot learning methods under one protocol, and compare them.

    \b
    Try: czsl-bench run --method oadis --dataset shapes
    """
    from czsl_bench.console import show_messages

    show_messages()


for job_commands in COMMANDS_BY_JOB.values():
    for command in job_commands:
        cli.add_command(command)


def main() -> None:
    """Runs the command line, and turns a user's mistake into a message and an exit status."""

    def tell(message: str) -> None:
        click.echo("\n".join(map(printable, message.splitlines())), err=True)

    use_utf8_output()
    # The imports create a million permanent objects. Each full garbage collection would visit all of them.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    sys.exit(guarded(lambda: cli(prog_name="czsl-bench"), tell))
