"""Generates a table of a module's public functions and classes from their signatures and docstrings."""

import importlib
import inspect

from manual.markup import first_paragraph, table


def signature_table(module_name: str) -> str:
    """Returns a table with the signature and the summary of each callable in the module's `__all__`."""
    module = importlib.import_module(module_name)
    rows = []
    for name in module.__all__:
        member = getattr(module, name)
        if not callable(member):
            continue
        is_exception = inspect.isclass(member) and issubclass(member, Exception)
        call = name if is_exception else f"{name}{_without_types(inspect.signature(member))}"
        rows.append((f"`{call}`", first_paragraph(member.__doc__)))
    return table(["Name", "What it does"], rows)


def _without_types(signature: inspect.Signature) -> inspect.Signature:
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)
