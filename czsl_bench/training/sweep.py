"""Carries a plan out: resources, banks, then a trial for each seed that is missing."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Protocol

from czsl_bench.errors import UserError, count
from czsl_bench.files import write_atomically
from czsl_bench.results.layout import PLAN, Progress
from czsl_bench.results.records import Failure, NewerFormat, Record, read_run, write_run
from czsl_bench.training import cluster
from czsl_bench.training.experiment import Experiment
from czsl_bench.training.plan import Item, Plan
from czsl_bench.training.resources import Node, Request, Wish, base_request, with_memory
from czsl_bench.training.seed import SeedJob

log = logging.getLogger(__name__)


class Display(Protocol):
    def bank(self, title: str, done: int, total: int) -> None: ...

    def seed(self, title: str, progress: Progress) -> None: ...

    def ended(self, title: str, message: str) -> None: ...


def review_records(plan: Plan) -> None:
    """Sets damaged records aside, so that their seeds count as missing."""
    for item in plan.items:
        edited = False
        for folder in item.folders:
            try:
                if folder.result.exists():
                    record = read_run(Record, folder.result)
                    edited |= record.content.source != item.experiment.run.content.source
            except NewerFormat:
                raise
            except UserError as error:
                folder.result.replace(folder.result.with_suffix(".damaged"))
                log.warning(f"{error} It was set aside, and its seed will be trained again.")
        if edited:
            log.warning(
                f"The source of {item.entry.name} has changed since its finished runs, but not its `version`, so they "
                "are kept. If you changed what it computes, raise that number."
            )


def requests_for(plan: Plan, wish: Wish, nodes: list[Node]) -> list[tuple[Item, Request]]:
    """The unfinished experiments with what each trial needs. One that cannot fit is refused by itself."""
    request = base_request(wish, nodes)
    plan.measure(int(max(node.memory for node in nodes)))
    requests = []
    for item in [item for item in plan.items if item.pending()]:
        if item.experiment.settings.train.precision == "fp16" and not request.gpus:
            raise UserError("train.precision = 'fp16' needs a GPU. On CPUs, use 'bf16' or 'fp32'.")
        try:
            requests.append((item, with_memory(request, item.footprint.memory, nodes, item.experiment.title)))
        except UserError as error:
            plan.refused.append(str(error))
            plan.items.remove(item)
    plan.require_something()
    return requests


def rehearse(plan: Plan, wish: Wish) -> list[tuple[Item, Request]]:
    """What a sweep would ask for, with nothing built or trained."""
    if not wish.address:
        return requests_for(plan, wish, [Node.local()])
    with cluster.connected(wish.address, Node.local()):
        return requests_for(plan, wish, cluster.nodes())


@contextmanager
def ready(plan: Plan, wish: Wish, display: Display) -> Iterator[list[tuple[Item, Request]]]:
    """Refuses what cannot run, fills the banks, and has Ray running."""
    local = Node.local()
    with ExitStack() as stack:
        if wish.address:
            stack.enter_context(cluster.connected(wish.address, local))
            decoded = [item.experiment for item in plan.items if "train" not in item.experiment.banks]
            images = [experiment.dataset.images("train").paths[0] for experiment in decoded]
            cluster.check_shared({"paths.runs": plan.paths.runs, "paths.cache": plan.paths.cache}, images)
        requests = requests_for(plan, wish, cluster.nodes() if wish.address else [local])
        plan.planner.fill_banks([item.experiment for item, _ in requests], display.bank)
        if requests and not wish.address:
            stack.enter_context(cluster.connected(None, local))
        yield requests


def run_sweep(plan: Plan, wish: Wish, display: Display) -> list[str]:
    """Returns the titles of the seeds that are still not done."""
    review_records(plan)
    if done := sum(len(item.folders) - len(item.pending()) for item in plan.items):
        log.info(f"{count(done, 'seed')} already done.")
    if any(item.pending() for item in plan.items):
        with ready(plan, wish, display) as requests:
            for item, _ in requests:
                _announce(plan, item)
            jobs = [
                (item.experiment, SeedJob(seed, item.folders[seed]), need)
                for item, need in requests
                for seed in item.pending()
            ]
            if busy := _run_jobs(jobs, display):
                log.info(f"Waiting for {count(len(busy), 'seed')} that another command is training.")
                _run_jobs([(experiment, replace(job, wait=True), need) for experiment, job, need in busy], display)
    return [_title(item.experiment, seed) for item in plan.items for seed in item.pending()]


def _title(experiment: Experiment, seed: int) -> str:
    return f"{experiment.title}, seed {seed}"


def _announce(plan: Plan, item: Item) -> None:
    experiment, folder = item.experiment, plan.runs.experiment(item.experiment.run)
    write_atomically(folder / PLAN, experiment.run.model_dump_json(indent=1))
    experiment.origin.save(folder)
    if not (plugin := experiment.blueprint.plugin).target:
        write_atomically(folder / plugin.path.name, plugin.text)


Job = tuple[Experiment, SeedJob, Request]


def _run_jobs(jobs: list[Job], display: Display) -> list[Job]:
    """Returns the jobs that another command holds."""
    if not jobs:
        return []
    from czsl_bench.training import trials  # only now, as it imports Ray

    open_jobs, busy = dict(enumerate(jobs)), []
    stale = {index: job.folder.read_progress() for index, (_, job, _) in open_jobs.items()}  # from a killed command
    errors_shown: set[str] = set()

    def look() -> None:
        for index, (experiment, job, _) in open_jobs.items():
            if (progress := job.folder.read_progress()) and progress != stale[index]:
                display.seed(_title(experiment, job.seed), progress)

    def ended(index: int, outcome: trials.Outcome) -> None:
        experiment, job, request = open_jobs.pop(index)
        title = _title(experiment, job.seed)
        if outcome.get("warning"):
            log.warning(outcome["warning"])
        if outcome.get("busy"):
            busy.append(jobs[index])
        elif job.folder.result.exists():
            display.ended(title, _verdict(read_run(Record, job.folder.result), request))
        else:
            error = outcome.get("error") or "It ended without a record."
            if outcome.get("lost"):
                with suppress(OSError):
                    write_run(Failure(**experiment.header(job.seed).header(), error=error), job.folder.path)
            display.ended(title, "failed, as above." if error in errors_shown else f"failed.\n{error}")
            errors_shown.add(error)

    trials.run_seeds(jobs, look, ended)
    return busy


def _verdict(record: Record, request: Request) -> str:
    chosen = f"best at epoch {record.epoch}, " if record.epoch else ""
    resumed = f", resumed from epoch {record.resumed[-1]}" if record.resumed else ""
    no_cuda = (
        ", on a CPU, as torch cannot use the GPU that Ray gave"
        if request.gpus and record.hardware["device"] == "cpu"
        else ""
    )
    return f"done, {chosen}val AUC@{record.k} {record.metrics.val[f'auc@{record.k}']:.1f}{resumed}{no_cuda}"
