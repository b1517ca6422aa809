"""Imports a method so that the side effects of its import apply only to its own training."""

import functools
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from czsl_bench.console import stdout_to_stderr
from czsl_bench.errors import UserError
from czsl_bench.launch.isolation.child_process import NO_BREAKPOINT, Child
from czsl_bench.launch.isolation.global_state import (
    FOR_TRAINING,
    THREADS,
    global_settings,
    restoring_globals,
    set_globals,
)
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor
from czsl_bench.plugins.plugin import Plugin


@dataclass(frozen=True)
class _Effects:
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


_effects = defaultdict[tuple[Path, str], _Effects](_Effects)  # cached, because a module runs only at its first import


def import_method(plugin: Plugin) -> dict[str, Any]:
    """Imports a method, and returns the global settings that the import changed.

    The settings are then restored. Whatever the import prints goes to standard error.
    """
    with restoring_globals(), stdout_to_stderr():
        set_globals(FOR_TRAINING)
        settings = global_settings().items()
        environment = dict(os.environ).items()
        plugin.load()
        effects = _effects[plugin.path, plugin.source]
        effects.settings.update(global_settings().items() - settings)
        effects.environment.update(os.environ.items() - environment)
    return effects.settings


def import_for_training(plugin: Plugin) -> None:
    """Imports a method and applies the side effects of its import.

    Call it inside `prepared_process`. The results then do not depend on where the method was first imported.
    """
    set_globals({name: value for name, value in import_method(plugin).items() if name != THREADS})
    os.environ.update(_effects[plugin.path, plugin.source].environment)


def probe_import(plugin: Plugin, timeout: float) -> None:
    """Tries the import in a child process first. Raises UserError if it ends the process or hangs."""
    try:
        fault = Supervisor(plugin.explain, timeout, Path(os.devnull)).run(functools.partial(_try_import, plugin))
    except ProcessLost as lost:
        fault = f"While it was imported, {lost}."
    if fault:
        raise UserError(f"The method '{plugin.name}' cannot be loaded:\n{fault}")


def _try_import(plugin: Plugin, _: Child) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        plugin.load()
    except UserError as error:
        if NO_BREAKPOINT in str(error):  # the fork may have caused any other error, so the real import reports those
            raise UserError(str(error).partition("\n")[2]) from None


def import_probed(plugin: Plugin, timeout: float) -> None:
    """Imports a method. One that is not built in is first tried in a child process."""
    if not plugin.built_in:
        probe_import(plugin, timeout)
    import_method(plugin)
