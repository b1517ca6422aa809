"""Generates tables of settings from the fields of pydantic models and from the docstrings below those fields."""

import ast
import inspect
import itertools
import textwrap

from pydantic import BaseModel

from czsl_bench.config.settings import Paths, Protocol, Train
from manual.markup import table, toml_value


def all_settings() -> str:
    """Returns a section for each of `paths`, `protocol` and `train`."""
    models = {"paths": Paths, "protocol": Protocol, "train": Train}
    return "\n\n".join(
        f"## `{name}`\n\n{inspect.getdoc(model)}\n\n{settings_table(name, model)}" for name, model in models.items()
    )


def settings_table(prefix: str, model: type[BaseModel]) -> str:
    """Returns a table with the key, the default and the meaning of each field of the model."""
    meanings = field_docstrings(model)
    rows = []
    for name, field in model.model_fields.items():
        # A computed default, such as the user's cache folder, differs between machines.
        default = "" if field.default_factory else toml_value(field.default)
        rows.append((f"`{prefix}.{name}`", default, meanings[name]))
    return table(["Setting", "Default", "Meaning"], rows)


def field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Returns the docstring below each field of the model or of one of its base classes."""
    found = {}
    for base in reversed(model.__mro__):
        if not base.__module__.startswith("czsl_"):
            continue
        definition = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        assert isinstance(definition, ast.ClassDef)
        for field, below in itertools.pairwise(definition.body):
            match field, below:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = text
    return found
