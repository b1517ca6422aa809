"""Carries a plan out: resources, banks, then a trial for each seed that is missing."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from czsl_bench.console import stdout_to_stderr
from czsl_bench.data.twins import shared_with_train
from czsl_bench.errors import UserError, count
from czsl_bench.experiments.spec import Experiment
from czsl_bench.files import write_atomically
from czsl_bench.launch import cluster, gpus, worker
from czsl_bench.launch.isolation.imports import import_probed
from czsl_bench.launch.jobs import SeedJob, require_lockable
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
from czsl_bench.records.io import NewerFormat, read_run, write_run
from czsl_bench.records.layout import PLAN
from czsl_bench.records.packs import FILES
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.plan import Plan, PlannedExperiment
from czsl_bench.sweeps.progress import ProgressDisplay
from czsl_bench.sweeps.suites import make_sweep_spec

log = logging.getLogger(__name__)


def review_records(plan: Plan) -> None:
    """Sets damaged and outdated records aside, so that their seeds count as missing."""
    for planned in plan.experiments:
        edited = False
        for folder in planned.folders:
            try:
                if folder.result.exists():
                    record = read_run(Record, folder.result)
                    source = planned.source and planned.source.folders[record.seed]
                    if record.marks.outdated or (
                        source and source.result.with_suffix(".outdated").exists() and not source.is_done()
                    ):
                        folder.result.replace(folder.result.with_suffix(".outdated"))
                        log.warning(f"{folder.result} is from before a correction. Its seed will be trained again.")
                    edited |= record.format >= 3 and record.content.source != planned.experiment.run.content.source
            except NewerFormat:
                raise
            except UserError as error:
                folder.result.replace(folder.result.with_suffix(".damaged"))
                log.warning(f"{error} It was set aside, and its seed will be trained again.")
        if edited:
            log.warning(
                f"The source of {planned.entry.name} has changed since its finished runs, but not its `version`, "
                "so they are kept. If you changed what it computes, raise that number."
            )


@contextmanager
def sweep_plan(options: ResourceOptions, **spec: Any) -> Iterator[Plan]:
    """A plan for `run` or `tune`. No method's import can end this process, and until the block ends none can print
    among the results."""
    with stdout_to_stderr(), gpus.hidden(options.on_cpus):
        yield Plan(make_sweep_spec(**spec), functools.partial(import_probed, timeout=options.timeout))


def requests_for(
    plan: Plan, options: ResourceOptions, nodes: list[Node], trials: int | None = None
) -> list[tuple[PlannedExperiment, ResourceRequest]]:
    """The unfinished experiments with what each trial needs. One that cannot fit is refused by itself.

    `trials` is how many can run at once, if that is not all the missing seeds.
    """
    whole = base_request(options, nodes)
    plan.measure(room_for(whole, nodes), options.timeout)
    trials = trials or max(
        sum(len(planned.pending()) for planned in plan.experiments if bool(planned.source) == later)
        for later in (False, True)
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
    """What a sweep would ask for, with nothing built or trained."""
    if not options.address:
        return requests_for(plan, options, [Node.local(not options.on_cpus)])
    with cluster.connected(options.address, Node.local(not options.on_cpus)):
        return requests_for(plan, options, cluster.surveyed_nodes())


@contextmanager
def ready(
    plan: Plan, options: ResourceOptions, display: ProgressDisplay, trials: int | None = None
) -> Iterator[list[tuple[PlannedExperiment, ResourceRequest]]]:
    """Refuses what cannot run, fills the banks, and has Ray running."""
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
        fill_banks(plan.workspace, [planned.experiment for planned, _ in requests], display.bank, own, apart=bool(own))
        if requests and not options.address:
            stack.enter_context(cluster.connected(None, local))
        yield requests


def run_sweep(
    plan: Plan, options: ResourceOptions, display: ProgressDisplay, trackers: tuple[str, ...] = ()
) -> list[str]:
    """Returns the titles of the seeds that are still not done."""
    review_records(plan)
    if done := sum(len(planned.folders) - len(planned.pending()) for planned in plan.experiments):
        log.info(f"{count(done, 'seed')} already done.")
    if any(planned.pending() for planned in plan.experiments):
        with ready(plan, options, display) as requests:
            for planned, _ in requests:
                announce(plan, planned)
                planned.experiment = replace(planned.experiment, trackers=trackers)
            jobs = [
                (planned.experiment, _job(planned, seed), need)
                for planned, need in requests
                for seed in planned.pending()
            ]
            _run_to_the_end([job for job in jobs if not job[1].source], display)
            _run_to_the_end([job for job in jobs if job[1].source and job[1].source.is_done()], display)
    return [_title(planned.experiment, seed) for planned in plan.experiments for seed in planned.pending()]


def _job(planned: PlannedExperiment, seed: int) -> SeedJob:
    return SeedJob(seed, planned.folders[seed], source=planned.source.folders[seed] if planned.source else None)


def _title(experiment: Experiment, seed: int) -> str:
    return f"{experiment.title}, seed {seed}"


def announce(plan: Plan, planned: PlannedExperiment) -> None:
    """Writes what is about to be trained, and from what, beside its seeds' folders."""
    planned.mark(shared_images=shared_with_train(planned.experiment.dataset, plan.paths.cache))
    experiment, folder = planned.experiment, plan.runs.experiment(planned.experiment.run)
    write_atomically(folder / PLAN, experiment.run.model_dump_json(indent=1))
    experiment.origin.save(folder)
    experiment.model_spec.plugin.keep(folder)
    if code := experiment.viewing.code:
        write_atomically(folder / FILES / code / Path(experiment.viewing.augment).name, experiment.viewing.source)
    trust(experiment.model_spec.plugin)


Job = tuple[Experiment, SeedJob, ResourceRequest]


def _run_to_the_end(jobs: list[Job], display: ProgressDisplay) -> None:
    while jobs:
        jobs = _run_jobs(jobs, display)


def _run_jobs(jobs: list[Job], display: ProgressDisplay) -> list[Job]:
    """Returns the jobs to run afterwards: those that another command holds, and those that need a GPU alone."""
    from czsl_bench.launch import trials  # only now, as it imports Ray

    open_jobs, later = dict(enumerate(jobs)), list[Job]()
    stale = {index: job.folder.read_progress() for index, (_, job, _) in open_jobs.items()}  # from a killed command
    shown: set[str] = set()

    def look() -> None:
        for index, (experiment, job, _) in open_jobs.items():
            if (progress := job.folder.read_progress()) and progress != stale[index]:
                display.seed(_title(experiment, job.seed), progress)

    def ended(index: int, outcome: worker.Outcome) -> None:
        experiment, job, request = open_jobs.pop(index)
        title, error = _title(experiment, job.seed), outcome.get("error") or "It ended without a record."
        for warning in outcome.get("warnings", ()):
            if warning not in shown:
                log.warning(warning)
                shown.add(warning)
        if outcome.get("busy"):
            later.append((experiment, replace(job, wait=True), request))
        elif job.folder.result.exists():
            display.ended(title, _verdict(read_run(Record, job.folder.result), request))
        elif request.alone and worker.ran_out_of_gpu_memory(error):
            job.folder.failure.unlink(missing_ok=True)
            later.append((experiment, job, request.alone))
            display.ended(title, "ran out of memory on a shared GPU, and will be tried again alone.")
        else:
            if outcome.get("lost"):
                with suppress(OSError):
                    write_run(Failure(**experiment.header(job.seed).header(), error=error), job.folder.path)
            printed = job.folder.path / worker.LOG
            where = f"\n{worker.pointer(printed)}" if printed.exists() else ""
            display.ended(title, ("failed, as above." if error in shown else f"failed.\n{error}") + where)
            shown.add(error)

    trials.run_seeds(jobs, look, ended)
    if busy := sum(job.wait for _, job, _ in later):
        log.info(f"Waiting for {count(busy, 'seed')} that another command is training.")
    return later


def _verdict(record: Record, request: ResourceRequest) -> str:
    chosen = f"best at epoch {record.epoch}, " if record.epoch else ""
    resumed = f", resumed from epoch {record.resumed[-1]}" if record.resumed else ""
    no_cuda = (
        ", on a CPU, as torch cannot use the GPU that Ray gave"
        if request.gpus and record.hardware["device"] == "cpu"
        else ""
    )
    auc = record.headline("val")
    return ". ".join([f"done, {chosen}{auc}{resumed}{no_cuda}", *record.notes])
