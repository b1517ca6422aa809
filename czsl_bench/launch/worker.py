"""Runs a trial inside a Ray worker. The worker itself runs no method's code, so each child starts clean."""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from czsl_bench.experiments.job import Job
from czsl_bench.launch.isolation.child_process import Child, Explain
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor
from czsl_bench.launch.jobs import run_seed
from czsl_bench.launch.ranks import PRELOADED, Work, launch_under
from czsl_bench.launch.search_trial import Stopped, run_search_trial
from czsl_bench.runtime.rank import TrialResources

LOG = "train.log"
RETRIES = 5  # after a lost worker, rank or node
Outcome = dict[str, Any]
_OUT_OF_GPU_MEMORY = re.compile(r"^torch\.\S*OutOfMemoryError|CUDA (error: )?out of memory|_STATUS_ALLOC_FAILED", re.M)


def log_hint(log: Path) -> str:
    """Returns a sentence that points to a trial's log file."""
    return f"All that it printed is in {log}"


def lost(cause: str) -> str:
    """Returns the error message for a trial whose process was lost in every attempt."""
    return (
        f"The process was lost {RETRIES + 1} times, perhaps for lack of memory; the last time, {cause}. "
        "Run the same command to continue, with a smaller train.batch_size if it happens again."
    )


def ran_out_of_gpu_memory(error: str) -> bool:
    """Checks the text of an error, because CUDA's libraries and a new context raise plain RuntimeErrors."""
    return bool(_OUT_OF_GPU_MEMORY.search(error))


def _prepare_to_fork() -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for module in PRELOADED:
        importlib.import_module(module)


def _with_retries(attempt: Callable[[], str | None]) -> str | None:
    for _ in range(RETRIES + 1):
        try:
            return attempt()
        except ProcessLost as error:
            cause = str(error)
    return lost(cause)


def supervised_seed(
    job: Job,
    resources: TrialResources,
    timeout: float,
    start_method: str = "fork",
    on_tick: Callable[[], None] = lambda: None,
) -> Outcome:
    """Trains a seed in child processes. Only a process that has imported no method may fork them."""
    warnings: list[str] = []

    def launch(work: Work, explain: Explain, resources: TrialResources) -> str | None:
        log = job.folder.path / LOG
        supervisor = Supervisor(explain, timeout, log, start_method=start_method, warnings=warnings, on_tick=on_tick)
        return _with_retries(functools.partial(launch_under, supervisor, work, resources))

    if start_method == "fork":
        _prepare_to_fork()
    outcome = run_seed(job, resources, launch)
    return {**outcome, "warnings": list(filter(None, [outcome.get("warning"), *warnings]))}


def supervised_search(job: Job, resources: TrialResources, timeout: float, report: Callable[[Outcome], bool]) -> bool:
    """Runs a search's trial in a child process.

    `report` returns whether the trial may continue, and this function returns its last answer.
    """
    may_continue = True
    plugin = job.experiment.model_spec.plugin

    def relay(metrics: Outcome) -> bool:
        nonlocal may_continue
        may_continue = may_continue and report(metrics)
        return may_continue

    _prepare_to_fork()
    job.folder.path.mkdir(parents=True, exist_ok=True)
    supervisor = Supervisor(plugin.explain, timeout, job.folder.path / LOG, relay)
    work = functools.partial(_search_in_child, job, resources)
    if error := _with_retries(functools.partial(supervisor.run, work)):
        relay({"epoch": 0, "val_auc": -1.0, "error": error})
    return may_continue


def _search_in_child(job: Job, resources: TrialResources, child: Child) -> None:
    def report(metrics: Outcome) -> None:
        if error := metrics.get("error"):
            print(error, file=sys.stderr)
        if not child.send(metrics):
            raise Stopped

    run_search_trial(job, resources, report)
