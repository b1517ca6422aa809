"""One seed as a job: its lock, its ranks, and its failure."""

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
    """Refuses a command at its start, before it has built a bank or started a trial."""
    require_locks(paths.runs, "paths.runs")
    require_locks(paths.cache, "paths.cache")


@contextmanager
def claimed(folder: SeedFolder, wait: bool) -> Iterator[bool]:
    """Holds a seed's lock, and says whether the seed is still to be trained. Raises Timeout if it is not to wait."""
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
    """Returns what the driver must be told. Only a lost rank raises, so that nothing else is tried again."""
    folder, explain = job.folder, functools.partial(_explain, job.experiment.model_spec.plugin)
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
    return (isinstance(error, OSError) and explain_os_error(error)) or plugin.explain(error)


def set_aside_if_damaged(folder: SeedFolder) -> str | None:
    try:
        if folder.checkpoint.exists():
            checkpoints.load(folder.checkpoint)
    except NewerFormat:
        raise
    except UserError as error:
        folder.checkpoint.replace(folder.checkpoint.with_suffix(".damaged"))
        return f"{error} The checkpoint was set aside, and the seed trained again from its start."
    return None
