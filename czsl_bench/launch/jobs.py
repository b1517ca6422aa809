"""Runs one seed as a job: takes its lock, starts its ranks, and records a failure."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import Timeout

from czsl_bench.config.settings import Paths
from czsl_bench.errors import UserError, explain_os_error
from czsl_bench.experiments.job import Job
from czsl_bench.files import require_locks
from czsl_bench.launch.isolation.imports import import_for_training
from czsl_bench.launch.ranks import Launcher, launch
from czsl_bench.model import checkpoints
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records.formats import Failure
from czsl_bench.records.io import NewerFormat, write_run
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.training.rescoring import rescore_seed
from czsl_bench.training.seed import train_seed


def require_lockable(paths: Paths) -> None:
    """Raises UserError if the run or cache folder has no file locks. Call it before any work starts."""
    require_locks(paths.runs, "paths.runs")
    require_locks(paths.cache, "paths.cache")


@contextmanager
def claimed(folder: SeedFolder, wait: bool) -> Iterator[bool]:
    """Holds a seed's lock, and yields whether the seed still has to be trained.

    If `wait` is False and another command holds the lock, it raises Timeout.
    """
    with folder.lock().acquire(timeout=-1 if wait else 0):
        if folder.result.exists():
            yield False
            return
        folder.clear_scratch()
        try:
            yield True
        finally:
            folder.clear_scratch()


def run_seed(job: Job, resources: TrialResources, launch: Launcher = launch) -> dict[str, Any]:
    """Runs a seed and returns its outcome for the driver.

    Errors are part of the outcome. Only a lost rank raises an exception, so that only this case is tried again.
    """
    folder = job.folder
    explain = functools.partial(_explain, job.experiment.model_spec.plugin)
    try:
        with claimed(folder, job.wait) as unfinished:
            if not unfinished:
                return {}
            warning = set_aside_if_damaged(folder)
            error = launch(functools.partial(_work, job), explain, resources)
            if error and not folder.result.exists():
                write_run(Failure(**job.experiment.header(job.seed).header(), error=error), folder.path)
                return {"error": error, "warning": warning}
            return {"warning": warning}
    except Timeout:
        return {"busy": True}
    except (OSError, UserError) as error:
        return {"error": explain(error)}


def _work(job: Job, resources: TrialResources) -> None:
    plugin = job.experiment.model_spec.plugin
    plugin.watch_opened_files()
    import_for_training(plugin)
    if job.experiment.is_rescored:
        rescore_seed(job, resources)
    else:
        train_seed(job, resources)


def _explain(plugin: Plugin, error: BaseException) -> str:
    if isinstance(error, OSError) and (message := explain_os_error(error)):
        return message
    return plugin.explain(error)


def set_aside_if_damaged(folder: SeedFolder) -> str | None:
    """Renames the seed's checkpoint if it cannot be loaded, and then returns a warning."""
    try:
        if folder.checkpoint.exists():
            checkpoints.load(folder.checkpoint)
    except NewerFormat:
        raise
    except UserError as error:
        folder.checkpoint.replace(folder.checkpoint.with_suffix(".damaged"))
        return f"{error} The checkpoint was set aside, and the seed trained again from its start."
    return None
