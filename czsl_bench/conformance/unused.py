"""Finds the parameters that get no gradient, and the settings with which they would get one."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Literal, get_args, get_origin

from czsl_bench.conformance.toy_task import SHORT_RUN, ToyTask
from czsl_bench.conformance.toy_training import steps


def unused_parameters(task: ToyTask) -> tuple[list[str], list[str]]:
    """Trains for a few steps. Returns the names of the parameters that got no gradient, and of those that got one."""
    model = task.build()
    trained = {name: parameter for name, parameter in model.method.named_parameters() if parameter.requires_grad}
    used = set()
    for _ in steps(task, model, 2 * SHORT_RUN):
        for name, parameter in trained.items():
            # A bias that a softmax cancels has a gradient of exactly zero, and is no fault.
            if parameter.grad is not None and (parameter.grad.any() or name.endswith("bias")):
                used.add(name)
    return [name for name in trained if name not in used], [name for name in trained if name in used]


def switches_that_use(task: ToyTask, unused: Collection[str]) -> dict[str, str]:
    """Returns, for each unused parameter, a change of one setting that gives the parameter a gradient."""
    found: dict[str, str] = {}
    for key, value in _other_switch_values(task):
        with suppress(Exception):  # the method need not allow every value
            for name in set(unused_parameters(task.with_setting(key, value))[1]).intersection(unused):
                found.setdefault(name, f"{key} = {json.dumps(value)}")
        if len(found) == len(unused):
            break
    return found


def _other_switch_values(task: ToyTask) -> Iterator[tuple[str, object]]:
    """Yields the other values of each switch: a boolean, a Literal, or a number that is 0, such as a loss weight."""
    config = task.model_spec.method_config
    for name, field in type(config).model_fields.items():
        key = f"method.{field.alias or name}"
        value = getattr(config, name)
        if get_origin(field.annotation) is Literal:
            yield from ((key, other) for other in get_args(field.annotation) if other != value)
        elif isinstance(value, bool):
            yield key, not value
        elif isinstance(value, int | float) and value == 0:
            yield key, 1 if isinstance(value, int) else 0.5
