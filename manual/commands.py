"""Generates the reference of the commands from their click definitions."""

import inspect
import re

import click

from czsl_bench.cli.main import COMMANDS_BY_JOB, cli
from manual.markup import table


def all_commands() -> str:
    """Returns an overview by job, and then a section for each command."""
    root = click.Context(cli, info_name="czsl-bench")
    overview = []
    sections = []
    for job, commands in COMMANDS_BY_JOB.items():
        overview.append((job, ", ".join(f"[`{command.name}`](#{command.name})" for command in commands)))
        sections.append(f"## {job}")
        sections += [_section(command, root) for command in commands]
    return "\n\n".join([table(["Job", "Commands"], overview), *sections])


def _section(command: click.Command, parent: click.Context) -> str:
    context = click.Context(command, parent, info_name=command.name)
    name = context.command_path.removeprefix("czsl-bench ")
    parts = [f"### `{name}`", _help_text(command)]
    if isinstance(command, click.Group):
        return "\n\n".join(parts + [_section(child, context) for child in command.commands.values()])
    parts.append(f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```")
    options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    if options:
        parts.append(table(["Option", "Meaning", "Default"], [_option_row(option, context) for option in options]))
    return "\n\n".join(parts)


def _option_row(option: click.Option, context: click.Context) -> tuple[str, str, str]:
    flags, text = option.get_help_record(context)
    default = re.search(r"\[default: ([^];]*(?:; [a-z][^];]*)?)", text)
    meaning = re.sub(r"(^|  )\[.*", "", text)  # click appends the default and the range in brackets
    # A bar would end the table's cell, even inside code.
    return f"`{flags.replace('|', '/')}`", meaning, default[1] if default else ""


def _help_text(command: click.Command) -> str:
    """Returns the help, with the paragraphs that click does not wrap as code blocks."""
    text = inspect.cleandoc(command.help or "")
    return re.sub(r"\x08\n(.*?)(?=\n\n|\Z)", r"```text\n\1\n```", text, flags=re.DOTALL)
