"""Writes small pieces of Markdown."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tomli_w

_LANGUAGES = {".py": "python", ".sh": "sh", ".toml": "toml", ".csv": "csv"}


def code_block(path: Path) -> str:
    """Returns a file's text as a fenced code block."""
    text = path.read_text(encoding="utf-8").rstrip()
    fence = "````" if "```" in text else "```"
    return f"{fence}{_LANGUAGES.get(path.suffix, 'text')}\n{text}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a table. Each cell is put on one line."""
    lines = [_row(headings), "|" + "---|" * len(headings), *map(_row, rows)]
    return "\n".join(lines)


def _row(cells: Sequence[object]) -> str:
    texts = [" ".join(str(cell).split()).replace("|", r"\|") for cell in cells]
    return f"| {' | '.join(texts)} |"


def toml_value(value: Any) -> str:
    """Returns a setting's value as code, in the form in which a user types it."""
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return f"`[{', '.join(toml_value(item).strip('`') for item in value)}]`"
    if isinstance(value, dict):
        entries = ", ".join(
            f"{toml_value(key).strip('`')} = {toml_value(item).strip('`')}" for key, item in value.items()
        )
        return f"`{{{entries}}}`"
    if value is None:
        return "not set"
    plain = value.as_posix() if isinstance(value, Path) else value
    return f"`{tomli_w.dumps({'v': plain}).removeprefix('v = ').strip()}`"


def first_paragraph(docstring: str) -> str:
    """Returns the summary of a docstring."""
    return re.split(r"\n\s*\n", docstring.strip())[0]
