"""Runs a plan: it assigns resources, fills the feature banks, and starts a trial for each missing seed."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from czsl_bench.console import stdout_to_stderr
from czsl_bench.data.duplicates import shared_with_train
from czsl_bench.errors import UserError, pluralize
from czsl_bench.experiments.job import Job
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.files import write_atomically
from czsl_bench.launch import cluster, gpus, sequential, worker
from czsl_bench.launch.isolation.imports import import_probed
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT
from czsl_bench.launch.jobs import require_lockable
from czsl_bench.launch.resources import (
    Node,
    ResourceOptions,
    ResourceRequest,
    base_request,
    gpu_share,
    room_for,
    with_memory,
)
from czsl_bench.plugins.trust import trust
from czsl_bench.records.formats import Failure, Record
from czsl_bench.records.io import read_run, write_run
from czsl_bench.records.pack_files import FILES
from czsl_bench.records.scanning import PLAN
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.naming import write_names
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.planned import PlannedExperiment
from czsl_bench.sweeps.progress import ProgressDisplay
from czsl_bench.sweeps.stale import set_aside_stale_records
from czsl_bench.sweeps.suites import make_sweep_spec

log = logging.getLogger(__name__)


@contextmanager
def sweep_plan(options: ResourceOptions, **spec: Any) -> Iterator[Plan]:
    """Makes the plan for `run` or `tune`.

    A method that crashes on import cannot end this process. Inside the block, whatever a method prints goes to standard
    error, so it does not mix with the results.
    """
    with stdout_to_stderr(), gpus.hidden(options.on_cpus):
        yield Plan(
            make_sweep_spec(**spec), functools.partial(import_probed, timeout=options.timeout), timeout=options.timeout
        )


def requests_for(
    plan: Plan, options: ResourceOptions, nodes: list[Node], trials: int | None = None
) -> list[tuple[PlannedExperiment, ResourceRequest]]:
    """Returns the unfinished experiments, each with the resources that one of its trials needs.

    An experiment that cannot fit is refused, and the others stay. `trials` is the number of trials that can run at
    once, if that is not the number of missing seeds.
    """
    whole = base_request(options, nodes)
    plan.measure(room_for(whole, nodes), options.timeout)
    if not options.uses_ray:
        trials = 1
    trials = trials or max(
        sum(len(planned.pending()) for planned in plan.experiments if planned.stage == stage)
        for stage in {planned.stage for planned in plan.experiments}
    )
    requests = []
    for planned in [planned for planned in plan.experiments if planned.pending()]:
        experiment, estimate = planned.experiment, planned.memory_estimate
        if experiment.settings.train.precision == "fp16" and not whole.gpus:
            raise UserError("train.precision = 'fp16' needs a GPU. On CPUs, use 'bf16' or 'fp32'.")
        try:
            request = with_memory(whole, estimate, nodes, experiment.title)
            if (share := gpu_share(options, nodes, estimate.memory, "train" not in experiment.banks, trials)) < 1:
                shared = base_request(replace(options, gpus_per_trial=share), nodes)
                request = replace(with_memory(shared, estimate, nodes, experiment.title), alone=request)
            requests.append((planned, request))
        except UserError as error:
            plan.refused.append(str(error))
            plan.experiments.remove(planned)
    plan.require_something()
    return requests


def dry_run_requests(plan: Plan, options: ResourceOptions) -> list[tuple[PlannedExperiment, ResourceRequest]]:
    """Returns the resources that the sweep would ask for, without building or training anything."""
    if not options.address:
        return requests_for(plan, options, [Node.local(not options.on_cpus)])
    with cluster.connected(options.address, Node.local(not options.on_cpus)):
        return requests_for(plan, options, cluster.surveyed_nodes())


@contextmanager
def ready(
    plan: Plan,
    options: ResourceOptions,
    display: ProgressDisplay,
    trials: int | None = None,
    experiments_of: Callable[[PlannedExperiment], list[ExperimentSpec]] = lambda planned: [planned.experiment],
) -> Iterator[list[tuple[PlannedExperiment, ResourceRequest]]]:
    """Refuses what cannot run, fills the banks, and starts Ray if the sweep uses it.

    `experiments_of` returns the experiments whose banks are needed. In a search, each trial is its own experiment.
    """
    require_lockable(plan.paths)
    local = Node.local(not options.on_cpus)
    with ExitStack() as stack:
        if options.address:
            stack.enter_context(cluster.connected(options.address, local))
            decoded = [planned.experiment for planned in plan.experiments if "train" not in planned.experiment.banks]
            images = [experiment.dataset.images("train").paths[0] for experiment in decoded]
            cluster.check_shared({"paths.runs": plan.paths.runs, "paths.cache": plan.paths.cache}, images)
        requests = requests_for(plan, options, cluster.surveyed_nodes() if options.address else [local], trials)
        own = [torch.device("cuda", index) for index in range(0 if options.on_cpus else len(gpus.usable()))]
        fill_banks(
            plan.workspace,
            [each for planned, _ in requests for each in experiments_of(planned)],
            display.bank,
            own,
            in_child=bool(own),
        )
        if requests and options.uses_ray and not options.address:
            stack.enter_context(cluster.connected(None, local))
        yield requests


def run_sweep(
    plan: Plan, options: ResourceOptions, display: ProgressDisplay, trackers: tuple[str, ...] = ()
) -> list[str]:
    """Trains the seeds that are missing. Returns the titles of those that are still not done."""
    set_aside_stale_records(plan.experiments)
    if done := sum(len(planned.folders) - len(planned.pending()) for planned in plan.experiments):
        log.info(f"{pluralize(done, 'seed')} already done.")
    if any(planned.pending() for planned in plan.experiments):
        with ready(plan, options, display) as requests:
            for planned, _ in requests:
                announce(plan, planned, options.timeout)
            write_names(plan)
            for stage in sorted({planned.stage for planned, _ in requests}):
                in_stage = [(planned, request) for planned, request in requests if planned.stage == stage]
                if stage:  # their parents may just have been trained again
                    set_aside_stale_records(planned for planned, _ in in_stage)
                jobs = [
                    (planned.job(seed, trackers), request)
                    for planned, request in in_stage
                    for seed in planned.pending()
                    if not planned.waits_for_parent(seed)
                ]
                while jobs:
                    jobs = _run_jobs(jobs, display, options.uses_ray)
    else:
        write_names(plan)
    return [planned.job(seed).title for planned in plan.experiments for seed in planned.pending()]


def announce(plan: Plan, planned: PlannedExperiment, timeout: float = STALL_TIMEOUT) -> None:
    """Takes the experiment's probe, and writes what is about to be trained beside its seeds' folders."""
    planned.take_probe(timeout)
    planned.mark(shared_images=shared_with_train(planned.experiment.dataset, plan.paths.cache))
    experiment, folder = planned.experiment, plan.runs.experiment(planned.experiment.run)
    write_atomically(folder / PLAN, experiment.run.model_dump_json(indent=1))
    experiment.origin.save(folder)
    experiment.model_spec.plugin.keep(folder)
    if code := experiment.viewing.code:
        write_atomically(folder / FILES / code / Path(experiment.viewing.augment).name, experiment.viewing.source)
    trust(experiment.model_spec.plugin)


Trial = tuple[Job, ResourceRequest]


def _run_jobs(jobs: list[Trial], display: ProgressDisplay, uses_ray: bool) -> list[Trial]:
    """Runs the jobs. Returns those to try again, because another command held them or they lacked GPU memory."""
    open_jobs = dict(enumerate(jobs))
    later: list[Trial] = []
    stale = {index: job.folder.read_progress() for index, (job, _) in open_jobs.items()}  # from a killed command
    shown: set[str] = set()

    def show_progress() -> None:
        for index, (job, _) in open_jobs.items():
            if (progress := job.folder.read_progress()) and progress != stale[index]:
                display.seed(job.title, progress)

    def ended(index: int, outcome: worker.Outcome) -> None:
        job, request = open_jobs.pop(index)
        title = job.title
        error = outcome.get("error") or "It ended without a record."
        for warning in outcome.get("warnings", ()):
            if warning not in shown:
                log.warning(warning)
                shown.add(warning)
        if outcome.get("busy"):
            later.append((replace(job, wait=True), request))
        elif job.folder.result.exists():
            display.ended(title, _final_line(read_run(Record, job.folder.result), request))
        elif request.alone and worker.ran_out_of_gpu_memory(error):
            job.folder.failure.unlink(missing_ok=True)
            later.append((job, request.alone))
            display.ended(title, "ran out of memory on a shared GPU, and will be tried again alone.")
        else:
            if outcome.get("lost"):
                with suppress(OSError):
                    write_run(Failure(**job.experiment.header(job.seed).header(), error=error), job.folder.path)
            printed = job.folder.path / worker.LOG
            where = f"\n{worker.log_hint(printed)}" if printed.exists() else ""
            display.ended(title, ("failed, as above." if error in shown else f"failed.\n{error}") + where)
            shown.add(error)

    if uses_ray:
        from czsl_bench.launch import trials  # imported here, because it imports Ray

        trials.run_seeds(jobs, show_progress, ended)
    else:
        sequential.run_seeds(jobs, show_progress, ended)
    if busy := sum(job.wait for job, _ in later):
        log.info(f"Waiting for {pluralize(busy, 'seed')} that another command is training.")
    return later


def _final_line(record: Record, request: ResourceRequest) -> str:
    """Returns the line that reports a finished seed."""
    chosen = f"best at epoch {record.epoch}, " if record.epoch else ""
    resumed = f", resumed from epoch {record.resumed[-1]}" if record.resumed else ""
    no_cuda = (
        ", on a CPU, as torch cannot use the GPU that it was given"
        if request.gpus and record.hardware["device"] == "cpu"
        else ""
    )
    auc = record.headline("val")
    return ". ".join([f"done, {chosen}{auc}{resumed}{no_cuda}", *record.notes])
