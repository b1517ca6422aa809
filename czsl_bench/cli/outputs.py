"""Protects the user's files: an output may replace only an earlier output of its own kind."""

import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import click

from czsl_bench.errors import UserError

Kind = Literal["table", "picture", "score file", "pack"]
force = click.option("--force", is_flag=True, help="Replace the output even if czsl-bench did not write it.")

_LARGEST_TEXT = 500_000_000  # bytes
_FIRST_HEADING = "(?:Method|Attribute|Attributes|Object)"
_MARKDOWN_TABLE = rf"### .*\n\n.*\n\n\| {_FIRST_HEADING} \|.*\n(?:\|.*\|\n)++(?:\n|- .*\n)*+"
# Each pattern matches a whole file in one of the formats of `table`.
_TABLE_FORMATS = (
    r"% Needs \\usepackage\{booktabs\}.*\n(?:\\begin\{table\*\}\n(?>(?s:.*?)\\end\{table\*\}\n))*+",
    rf"(?:{_MARKDOWN_TABLE})++",
    rf"(?=.*: )(?:.+\n){{1,9}}\n(?:.+\n){{0,9}}{_FIRST_HEADING}\b.*\n─+\n(?s:.*)",
    r"dataset,method,n,.*,id,ranking,(?s:.*)",
    r"(?:dataset,)?block,method,name,marks,(?s:.*)",
    r"\s*<!doctype html>\n(?:.*\n){1,6}<title>czsl-bench report</title>(?s:.*)",
)
# How PNG, SVG and PDF store the creator that czsl_bench.plotting gives them.
_PICTURE_STAMPS = (b"tEXtSoftware\0czsl-bench", b"<dc:title>czsl-bench</dc:title>", b"/Creator (czsl-bench)")


def _is_json_table(text: str) -> bool:
    lines = json.loads(text)
    if not isinstance(lines, list) or not lines or not isinstance(lines[0], dict):
        return False
    keys = lines[0].keys()
    return keys >= {"method", "id", "ranking", "protocol"} or keys >= {"method", "block", "marks", "protocol"}


def _is_table(path: Path) -> bool:
    if path.stat().st_size > _LARGEST_TEXT:
        return False
    text = path.read_text(encoding="utf-8")
    return any(re.fullmatch(pattern, text) for pattern in _TABLE_FORMATS) or _is_json_table(text)


def _is_picture(path: Path) -> bool:
    if path.stat().st_size > _LARGEST_TEXT:
        return False
    content = path.read_bytes()
    return any(stamp in content for stamp in _PICTURE_STAMPS)


def _is_score_file(path: Path) -> bool:
    """A score file from another program has the same arrays as ours, so `export` signs the archive."""
    with zipfile.ZipFile(path) as archive:
        return archive.comment == b"czsl-bench"


def _is_pack(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return "pack.json" in archive.namelist() and b'"czsl-bench"' in archive.read("pack.json")


_RECOGNISERS: dict[Kind, Callable[[Path], bool]] = {
    "table": _is_table,
    "picture": _is_picture,
    "score file": _is_score_file,
    "pack": _is_pack,
}


def require_replaceable(path: Path | None, kind: Kind, force: bool) -> None:
    """Refuses a path that holds anything but an earlier output of this kind. Commands call it before they work."""
    if path is None or not path.exists():
        return
    if not path.is_file():
        raise UserError(f"{path} is not a regular file, so the {kind} cannot be written there. Choose another path.")
    if force or not path.stat().st_size:
        return
    try:
        recognised = _RECOGNISERS[kind](path)
    except (ValueError, RecursionError, zipfile.BadZipFile):
        recognised = False
    if not recognised:
        raise UserError(
            f"{path} exists, and is not a {kind} that czsl-bench wrote. "
            "Choose another path, or give --force to replace it."
        )
