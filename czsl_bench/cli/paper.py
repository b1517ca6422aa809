"""The command paper, which writes the tables, plots and numbers of a suite."""

import re
from pathlib import Path
from typing import Any

import click

from czsl_bench.cli import options, outputs
from czsl_bench.errors import UserError, list_names, printable

# The first line of each text file. Its checksum shows whether the user has edited the file since.
_STAMP = "% Written by `czsl-bench paper`. Change the suite, not this file. Checksum: "


@click.command()
@click.argument("suite", type=click.Path(path_type=Path))
@click.option(
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write the files into.",
)
@outputs.force
@options.trust_source
@options.settings(*options.PATHS)
def paper(suite: Path, output: Path, force: bool, trust_source: bool, overrides: dict[str, Any]) -> None:
    """Write a suite's tables, plots and numbers, for a LaTeX paper.

    It uses the experiments that `czsl-bench run --suite SUITE` last ran, and trains nothing.
    """
    from czsl_bench.config.precedence import UserSettings
    from czsl_bench.console import say, stdout_to_stderr
    from czsl_bench.files import write_atomically
    from czsl_bench.reporting.paper.build import Paper
    from czsl_bench.reporting.paper.rows import SuiteResults
    from czsl_bench.sweeps.suite_file import Suite

    read = Suite.read(suite)
    paths = UserSettings.load(overrides).including(read.settings).paths
    results = SuiteResults(read, paths.runs)
    for problem in results.problems:
        say(f"Warning: {problem}", "yellow")
    with stdout_to_stderr():
        contents = Paper(results, paths, options.accepts_source(trust_source)).files()
    files = {output / name: content for name, content in contents.items()}
    for path, content in files.items():
        if isinstance(content, bytes):
            outputs.require_replaceable(path, "picture", force)
        elif path.is_dir() or (path.exists() and not force and not _is_as_written(path)):
            raise UserError(
                f"{path} exists, and `paper` did not write it as it is now. So nothing was written. "
                "Move it, choose another --output, or give --force to replace it."
            )
    for path, content in files.items():
        write_atomically(path, content if isinstance(content, bytes) else _stamped(content))
        click.echo(printable(str(path)))
    if stale := [path.name for path in sorted(output.glob("*.tex")) if path not in files and _is_as_written(path)]:
        say(
            f"Warning: this suite does not make {list_names(stale)} in {output}, so those numbers may be old.", "yellow"
        )


def _stamped(text: str) -> str:
    from czsl_bench.files import digest

    text = text.replace("\r\n", "\n")
    return f"{_STAMP}{digest(text)}\n{text}"


def _is_as_written(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text == _stamped(re.sub(r"^.*\n", "", text))
