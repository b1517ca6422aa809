"""Runs trials with Ray Tune. Only this module and cluster.py import Ray."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from czsl_bench.errors import UserError
from czsl_bench.experiments.job import Job
from czsl_bench.launch import cluster, worker
from czsl_bench.launch.resources import ResourceRequest
from czsl_bench.launch.worker import RETRIES, Outcome
from czsl_bench.runtime.rank import TrialResources

_POLL_SECONDS = 0.2
_SECONDS_WITHOUT_A_NODE = 60
_SECONDS_TO_END = 3


def _enter_trial(request: ResourceRequest, folder: str) -> TrialResources:
    """Moves the worker into the driver's working folder, and returns the trial's resources."""
    with suppress(OSError):  # another node may not have it
        os.chdir(folder)
    gpu_ids = tuple(str(gpu) for gpu in ray.get_gpu_ids())
    return TrialResources(request.processes, request.cores // request.processes, request.gpus, gpu_ids)


def _share(jobs: Sequence[tuple[Job, ResourceRequest]]) -> list[Any]:
    """Puts the jobs into Ray's object store. The seeds of one experiment share one copy of it."""
    experiments = {id(job.experiment): job.experiment for job, _ in jobs}
    shared = {key: ray.put(experiment) for key, experiment in experiments.items()}
    return [ray.put((replace(job, experiment=shared[id(job.experiment)]), request)) for job, request in jobs]


def _fetch(reference: Any) -> tuple[Job, ResourceRequest]:
    job, request = ray.get(reference)
    return replace(job, experiment=ray.get(job.experiment)), request


def _seed_trial(config: dict[str, int], references: list[Any], folder: str) -> Outcome:
    job, request = _fetch(references[config["job"]])
    return {"outcome": worker.supervised_seed(job, _enter_trial(request, folder), request.timeout)}


def _search_trial(config: dict[str, int], references: list[Any], folder: str) -> None:
    def report(outcome: Outcome) -> bool:
        try:
            tune.report(outcome)
        except SystemExit:  # this is how Tune ends a trial that ASHA has stopped
            return False
        return True

    job, request = _fetch(references[config["job"]])
    if not worker.supervised_search(job, _enter_trial(request, folder), request.timeout, report):
        raise SystemExit(0)


class _TrialMonitor(tune.Callback):
    def __init__(
        self, requests: set[ResourceRequest], on_tick: Callable[[], None], ended: Callable[[Any, str | None], None]
    ) -> None:
        self.requests = requests
        self.on_tick = on_tick
        self.ended = ended
        self.last_tick = self.last_fit = time.monotonic()
        self.trials: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its callbacks to restore a run, which we never do

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.trials = trials
        now = time.monotonic()
        if now - self.last_tick < _POLL_SECONDS:
            return
        self.last_tick = now
        self.on_tick()
        if now - self.last_fit > _SECONDS_WITHOUT_A_NODE / 10:
            nodes = cluster.nodes()
            if all(any(request.fits(node) for node in nodes) for request in self.requests):
                self.last_fit = now
            elif now - self.last_fit > _SECONDS_WITHOUT_A_NODE:
                raise UserError("No node that can hold a trial is left. Add one, and run the same command to continue.")

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.ended(trial, None)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = trial.get_error()
        died = error is None or isinstance(error, ray.exceptions.RayActorError)
        self.ended(trial, worker.lost("its worker died" if died else str(error).strip().splitlines()[-1]))

    def end_trials(self) -> None:
        """Kills the workers, and with them their children. During Ray's shutdown they would train on for seconds."""
        actors = [actor for trial in self.trials if (actor := trial.temporary_state.ray_actor)]
        for actor in actors:
            ray.kill(actor)
        deadline = time.monotonic() + _SECONDS_TO_END
        for actor in actors:
            with suppress(ray.exceptions.RayError):
                ray.get(actor.__ray_ready__.remote(), timeout=max(deadline - time.monotonic(), 0))


def _resources(request: ResourceRequest) -> Any:
    return tune.PlacementGroupFactory([{"CPU": request.cores, "GPU": request.gpus, "memory": request.memory}])


def _fit(trainable: Any, space: Mapping[str, Any], monitor: _TrialMonitor, **options: Any) -> None:
    # Tune's own files are not needed afterwards, because our checkpoints and records are under paths.runs.
    with tempfile.TemporaryDirectory(prefix="czsl-tune-", ignore_cleanup_errors=True) as storage:
        run_config = tune.RunConfig(
            name="trials",
            storage_path=storage,
            verbose=0,
            callbacks=[monitor],
            failure_config=tune.FailureConfig(max_failures=RETRIES),
        )
        tune_config = tune.TuneConfig(reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id, **options)
        try:
            tune.Tuner(trainable, param_space=dict(space), tune_config=tune_config, run_config=run_config).fit()
        except BaseException:
            monitor.end_trials()
            raise


def _run_trials(
    trial: Callable[..., Any],
    jobs: Sequence[tuple[Job, ResourceRequest]],
    on_tick: Callable[[], None],
    ended: Callable[[Any, str | None], None],
    **options: Any,
) -> None:
    requests = [request for _, request in jobs]
    trainable = tune.with_parameters(trial, references=_share(jobs), folder=os.getcwd())
    trainable = tune.with_resources(trainable, lambda config: _resources(requests[config["job"]]))
    space = {"job": tune.grid_search(list(range(len(jobs))))}
    _fit(trainable, space, _TrialMonitor(set(requests), on_tick, ended), **options)


def run_seeds(
    jobs: Sequence[tuple[Job, ResourceRequest]], on_tick: Callable[[], None], ended: Callable[[int, Outcome], None]
) -> None:
    """Runs one trial for each job.

    `on_tick` is called regularly while the jobs run, and `ended` is called with each job's index and outcome.
    """

    def trial_ended(trial: Any, lost: str | None) -> None:
        ended(trial.config["job"], {"error": lost, "lost": True} if lost else trial.last_result.get("outcome", {}))

    _run_trials(_seed_trial, jobs, on_tick, trial_ended)


def run_search(jobs: Sequence[Job], request: ResourceRequest, ended: Callable[[Job, Outcome], None]) -> None:
    """Runs a search's trials under ASHA, which stops the weak ones early. `ended` gets each job and its last report."""
    epochs = jobs[0].experiment.settings.train.epochs
    again: list[Job] = []  # the trials that ran out of memory on a shared GPU

    def trial_ended(trial: Any, lost: str | None) -> None:
        job = jobs[trial.config["job"]]
        report = {"error": lost} if lost else trial.last_result
        error = report.get("error")
        if not error:
            ended(job, report)
        elif request.alone and worker.ran_out_of_gpu_memory(error):
            again.append(job)
        else:
            ended(job, {**report, "error": f"{error}\n{worker.log_hint(job.folder.path / worker.LOG)}"})

    grace_period = max(epochs // 9, 1)
    scheduler = ASHAScheduler("epoch", "val_auc", "max", max_t=epochs, grace_period=grace_period, reduction_factor=3)
    _run_trials(_search_trial, [(job, request) for job in jobs], lambda: None, trial_ended, scheduler=scheduler)
    if again and request.alone:
        run_search(again, request.alone, ended)
