"""Runs the checks in a child process, so that `check` can report a method that hangs, crashes or exits."""

import functools
from collections.abc import Callable

from czsl_bench.config.precedence import UserSettings
from czsl_bench.conformance.checks import ENDS_NORMALLY, CheckResult, check
from czsl_bench.data.dataset import Dataset
from czsl_bench.errors import UserError
from czsl_bench.launch.isolation.child_process import Child
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.plugins.registry import Entry
from czsl_bench.runtime.heartbeat import beat


def check_supervised(
    entry: Entry,
    config: UserSettings,
    stall_timeout: float,
    show: Callable[[CheckResult], None],
    dataset: Dataset | None = None,
) -> None:
    """Runs the checks and calls `show` with each result.

    A method counts as hanging if no training step or check finishes for `stall_timeout` seconds.
    """

    def receive(message: CheckResult | str) -> None:
        if isinstance(message, str):
            raise UserError(message)
        show(message)

    work = functools.partial(_check_in_child, entry, config, dataset)
    try:
        fault = Supervisor(Plugin.read(entry).explain, stall_timeout, on_message=receive).run(work)
    except ProcessLost as lost:
        fault = f"The method's process was lost: {lost}. Look for os.kill, or a lack of memory."
    if fault:
        show(CheckResult(ENDS_NORMALLY, fault))


def _check_in_child(entry: Entry, config: UserSettings, dataset: Dataset | None, child: Child) -> None:
    try:
        for result in check(entry, config, dataset):
            beat()
            child.send(result)
    except UserError as error:
        child.send(str(error))
