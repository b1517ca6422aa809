"""Prints results to standard output, and messages to standard error."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from czsl_bench.errors import printable
from czsl_bench.system import flush_output

messages = Console(stderr=True)


def say(message: str, style: str = "") -> None:
    """Prints a message to standard error, without its control characters."""
    messages.print(Text("\n".join(map(printable, message.splitlines())), style), soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say(("Warning: " if warning else "") + record.getMessage(), "yellow" if warning else "")


def show_messages() -> None:
    """Sends the package's log messages to standard error."""
    logger = logging.getLogger("czsl_bench")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirects standard output to standard error, whether it comes from Python, from C or from a subprocess."""
    flush_output()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        flush_output()
        os.dup2(results, 1)
        os.close(results)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table to standard output."""
    table = Table(
        *(Column(heading, overflow="fold") for heading in headings),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console().print(table)
