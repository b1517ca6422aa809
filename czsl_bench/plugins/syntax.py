"""Hashes Python source by its syntax tree, so that its formatting does not matter."""

import ast
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from czsl_bench.files import digest

_LAYOUT_FIELDS = ("kind", "type_comment", "type_ignores", "ctx")
_READS_DOCSTRINGS = ("__doc__", "getdoc")


def _parsed(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # the import shows any warnings
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def syntax_digest(source: bytes) -> str:
    """Returns a digest that ignores comments, docstrings and formatting, and is the same in every Python version.

    Stored ids contain this digest, so it must never change. We cannot use `ast.dump`, which changes between versions.
    """
    tree = _parsed(source)
    if tree is None:
        return digest(source)
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    return digest(list(_tokens(tree, keep_docstrings=not names.isdisjoint(_READS_DOCSTRINGS))))


def _tokens(tree: ast.AST, keep_docstrings: bool) -> Iterator[str]:
    pending: list[Any] = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, ast.Constant):
            yield ascii(item.value)
        elif isinstance(item, ast.AST):
            fields = {}
            for name, value in sorted(ast.iter_fields(item)):
                if isinstance(value, list):
                    value = [part for part in value if not _has_no_effect(part, item, keep_docstrings)]
                # Fields that a later Python adds are empty in code that an earlier one can read.
                if name not in _LAYOUT_FIELDS and value not in (None, []):
                    fields[name] = value
            yield f"{type(item).__name__}({','.join(fields)})"
            pending.extend(fields.values())
        elif isinstance(item, list):
            yield f"[{len(item)}]"
            pending.extend(item)
        else:
            yield "" if item is None else ascii(item)  # a gap in a list, as in {**a}, is not the constant None


def _has_no_effect(node: object, parent: ast.AST, keep_docstrings: bool) -> bool:
    match node:
        case ast.Expr(value=ast.Constant(value=str())):
            return not keep_docstrings
        case ast.Constant(value=""):  # some versions pad f-strings with these
            return isinstance(parent, ast.JoinedStr)
    return isinstance(node, ast.Pass)
