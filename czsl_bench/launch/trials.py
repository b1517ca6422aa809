"""Ray Tune runs the trials. With cluster.py, this is all that imports Ray."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator

from czsl_bench.config.settings import Range
from czsl_bench.errors import UserError
from czsl_bench.experiments.spec import Experiment
from czsl_bench.launch import cluster, worker
from czsl_bench.launch.jobs import SeedJob
from czsl_bench.launch.resources import ResourceRequest
from czsl_bench.launch.worker import RETRIES, Outcome
from czsl_bench.runtime.rank import TrialResources

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_WITHOUT_A_NODE = 60
_SECONDS_TO_END = 3


def _settle(request: ResourceRequest, folder: str) -> TrialResources:
    with suppress(OSError):  # another node may not have it
        os.chdir(folder)
    gpu_ids = tuple(str(gpu) for gpu in ray.get_gpu_ids())
    return TrialResources(request.processes, request.cores // request.processes, request.gpus, gpu_ids)


def _seed_trial(config: dict[str, int], references: list[Any], folder: str) -> Outcome:
    experiment, job, request = ray.get(references[config["job"]])
    return {"outcome": worker.supervised_seed(ray.get(experiment), job, _settle(request, folder), request.timeout)}


def _search_trial(
    config: dict[str, Any], experiment: Experiment, request: ResourceRequest, folder: str, logs: Path
) -> None:
    def report(figures: dict[str, Any]) -> bool:
        try:
            tune.report(figures)
        except SystemExit:  # how Tune ends a trial that ASHA has stopped
            return False
        return True

    log = _log_of(logs, tune.get_context().get_trial_id())
    if not worker.supervised_search(experiment, config, _settle(request, folder), request.timeout, log, report):
        raise SystemExit(0)


def _log_of(logs: Path, trial_id: str) -> Path:
    return logs / f"trial-{trial_id}" / worker.LOG


class _TrialMonitor(tune.Callback):
    def __init__(
        self, requests: set[ResourceRequest], look: Callable[[], None], ended: Callable[[Any, str | None], None]
    ) -> None:
        self.requests, self.look, self.ended = requests, look, ended
        self.last_look = self.last_fit = time.monotonic()
        self.trials: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its callbacks for a restore that we never ask of it

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.trials = trials
        if (now := time.monotonic()) - self.last_look < _SECONDS_BETWEEN_LOOKS:
            return
        self.last_look = now
        self.look()
        if now - self.last_fit > _SECONDS_WITHOUT_A_NODE / 10:
            nodes = cluster.nodes()
            if all(any(request.fits(node) for node in nodes) for request in self.requests):
                self.last_fit = now
            elif now - self.last_fit > _SECONDS_WITHOUT_A_NODE:
                raise UserError("No node that can hold a trial is left. Add one, and run the same command to go on.")

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.ended(trial, None)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = trial.get_error()
        died = error is None or isinstance(error, ray.exceptions.RayActorError)
        self.ended(trial, worker.lost("its worker died" if died else str(error).strip().splitlines()[-1]))

    def end_trials(self) -> None:
        """Left to Ray's shutdown, they would train on for seconds. A worker's children end with it."""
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
    # Tune's own files are of no use afterwards: checkpoints and records are ours, under paths.runs.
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


def run_seeds(
    jobs: Sequence[tuple[Experiment, SeedJob, ResourceRequest]],
    look: Callable[[], None],
    ended: Callable[[int, Outcome], None],
) -> None:
    """One trial for each job. `look` is called often while they run, and `ended` with each job's index."""
    experiments = {id(experiment): experiment for experiment, _, _ in jobs}
    shared = {key: ray.put(experiment) for key, experiment in experiments.items()}
    references = [ray.put((shared[id(experiment)], job, request)) for experiment, job, request in jobs]
    requests = [request for _, _, request in jobs]

    def trial_ended(trial: Any, lost: str | None) -> None:
        ended(trial.config["job"], {"error": lost, "lost": True} if lost else trial.last_result.get("outcome", {}))

    trainable = tune.with_parameters(_seed_trial, references=references, folder=os.getcwd())
    trainable = tune.with_resources(trainable, lambda config: _resources(requests[config["job"]]))
    _fit(trainable, {"job": tune.grid_search(list(range(len(jobs))))}, _TrialMonitor(set(requests), look, trial_ended))


def run_search(
    experiment: Experiment,
    request: ResourceRequest,
    space: Mapping[str, Range],
    trials: int,
    ended: Callable[[dict[str, Any], Outcome], None],
    logs: Path,
) -> None:
    """Random search under ASHA. `ended` gets each trial's settings and its last report; its log is under `logs`."""

    def domain(dimension: Range) -> Any:
        if dimension.choice:
            return tune.choice(dimension.choice)
        return tune.loguniform(*dimension.log) if dimension.log else tune.uniform(*dimension.extremes())

    epochs, again = experiment.settings.train.epochs, list[dict[str, Any]]()

    def trial_ended(request: ResourceRequest, trial: Any, lost: str | None) -> None:
        report = {"error": lost} if lost else trial.last_result
        if not (error := report.get("error")):
            ended(trial.config, report)
        elif request.alone and worker.ran_out_of_gpu_memory(error):
            again.append(trial.config)
        else:
            ended(trial.config, {**report, "error": f"{error}\n{worker.pointer(_log_of(logs, trial.trial_id))}"})

    def search(request: ResourceRequest, count: int, points: list[dict[str, Any]]) -> None:
        arguments = {"experiment": experiment, "request": request, "folder": os.getcwd(), "logs": logs}
        _fit(
            tune.with_resources(tune.with_parameters(_search_trial, **arguments), _resources(request)),
            {key: domain(dimension) for key, dimension in space.items()},
            _TrialMonitor({request}, lambda: None, functools.partial(trial_ended, request)),
            num_samples=count,
            search_alg=BasicVariantGenerator(points, random_state=0),
            scheduler=ASHAScheduler(
                "epoch", "val_auc", "max", max_t=epochs, grace_period=max(epochs // 9, 1), reduction_factor=3
            ),
        )

    search(request, trials, [])
    if again and request.alone:
        search(request.alone, len(again), again)
