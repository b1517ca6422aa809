"""The encoding of a command's output."""

import io
import sys


def use_utf8_output() -> None:
    """Makes redirected output the same bytes on every system. Windows would use a code page without ↗, and CRLF."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
