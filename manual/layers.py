"""Generates the table of the shared layers from their signatures and docstrings."""

import inspect

from czsl_bench import layers
from manual.markup import first_paragraph, table


def layer_table() -> str:
    """Returns a table with the signature and the summary of each name in `czsl_bench.layers`."""
    rows = []
    for name in layers.__all__:
        layer = getattr(layers, name)
        parameters = [
            parameter.name if parameter.default is parameter.empty else f"{parameter.name}={parameter.default!r}"
            for parameter in inspect.signature(layer).parameters.values()
        ]
        rows.append((f"`{name}({', '.join(parameters)})`", first_paragraph(layer.__doc__)))
    return table(["Layer or function", "What it does"], rows)
