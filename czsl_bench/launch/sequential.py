"""Trains seeds one after another without Ray, each in a new process."""

import os
from collections.abc import Callable, Sequence

from czsl_bench.experiments.job import Job
from czsl_bench.launch.isolation.global_state import restoring_globals
from czsl_bench.launch.ranks import clean_start_method
from czsl_bench.launch.resources import ResourceRequest
from czsl_bench.launch.worker import Outcome, supervised_seed
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.system import HUGE_PAGES


def run_seeds(
    jobs: Sequence[tuple[Job, ResourceRequest]], on_tick: Callable[[], None], ended: Callable[[int, Outcome], None]
) -> None:
    """Runs each job as a Ray worker would.

    `on_tick` is called regularly while the jobs run, and `ended` is called with each job's index and outcome.
    """
    with restoring_globals():
        os.environ.setdefault("PYTHONHASHSEED", "0")  # as under Ray, for a method that iterates over a set of names
        os.environ.setdefault(*HUGE_PAGES)
        for index, (job, request) in enumerate(jobs):
            resources = TrialResources(request.processes, request.cores // request.processes, request.gpus)
            ended(index, supervised_seed(job, resources, request.timeout, clean_start_method(), on_tick))
