"""One seed from start to record: its lock, checkpoints, progress and failure."""

import functools
import platform
import resource
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from czsl_bench import __version__
from czsl_bench.errors import UserError, explain_os_error
from czsl_bench.plugins import Plugin
from czsl_bench.results.findings import write_result
from czsl_bench.results.layout import Progress, SeedFolder
from czsl_bench.results.records import Failure, NewerFormat, write_run
from czsl_bench.training import checkpoints
from czsl_bench.training.experiment import Experiment
from czsl_bench.training.loop import Trainer
from czsl_bench.training.ranks import Allotment, Rank, launch

_TIME_BETWEEN_SAVES = 20  # in multiples of what a save takes, when train.checkpoint_every is 0
_SECONDS_BETWEEN_REPORTS = 0.2


@dataclass(frozen=True)
class SeedJob:
    seed: int
    folder: SeedFolder
    wait: bool = False  # for another command that holds the seed


def run_seed(experiment: Experiment, job: SeedJob, allotment: Allotment) -> dict[str, Any]:
    """Returns what the driver must be told. Only a lost rank raises, so that nothing else is tried again."""
    folder = job.folder
    try:
        with folder.lock().acquire(timeout=-1 if job.wait else 0):
            if folder.result.exists():
                return {}
            folder.clear_scratch()
            warning = _set_aside_if_damaged(folder)
            explain = functools.partial(_explain, experiment.blueprint.plugin)
            error = launch(functools.partial(_train, experiment, job), explain, allotment)
            folder.clear_scratch()
            if error and not folder.result.exists():
                write_run(Failure(**experiment.header(job.seed).header(), error=error), folder.path)
                return {"error": error, "warning": warning}
            return {"warning": warning}
    except Timeout:
        return {"busy": True}
    except (OSError, UserError) as error:
        return {"error": _explain(experiment.blueprint.plugin, error)}


def _explain(plugin: Plugin, error: BaseException) -> str:
    return (isinstance(error, OSError) and explain_os_error(error)) or plugin.explain(error)


def _set_aside_if_damaged(folder: SeedFolder) -> str | None:
    try:
        if folder.checkpoint.exists():
            checkpoints.load(folder.checkpoint)
    except NewerFormat:
        raise
    except UserError as error:
        folder.checkpoint.replace(folder.checkpoint.with_suffix(".damaged"))
        return f"{error} The checkpoint was set aside, and the seed trained again from its start."
    return None


def _train(experiment: Experiment, job: SeedJob, allotment: Allotment) -> None:
    started, folder = time.perf_counter(), job.folder
    with suppress(OSError):  # Linux forgets the peak memory of this worker's earlier trials
        Path("/proc/self/clear_refs").write_text("5")
    rank = Rank(allotment, experiment.settings.train.precision)
    with Trainer(experiment, job.seed, rank) as trainer:
        if folder.checkpoint.exists():
            trainer.resume(folder.checkpoint)
        history = trainer.history
        earlier = history.seconds["train"] + history.seconds["eval"]
        rank.gather(None)  # every rank has read the checkpoint before the first replaces it
        keeper = _Keeper(trainer, folder) if rank.index == 0 else None
        for _ in trainer.epochs():
            if keeper:
                keeper.after_epoch()

        judging = time.perf_counter()
        if trainer.total_epochs:
            trainer.learner.load_state_dict(trainer.best_weights)
        option, summaries = trainer.judge.verdict()
        history.seconds["eval"] += time.perf_counter() - judging
    if rank.index == 0:
        vocabulary = experiment.blueprint.vocabulary
        checkpoints.save_model(folder.model, trainer.learner.state_dict(), vocabulary)
        seconds = {**history.seconds, "total": earlier + time.perf_counter() - started}
        write_result(
            folder,
            experiment.header(job.seed),
            summaries,
            (vocabulary.attrs, vocabulary.objs),
            epoch=history.best_epoch,
            option=option,
            val_curve=history.epochs,
            stream=history.stream,
            resumed=history.resumed,
            **circumstances(rank, seconds),
        )
        folder.checkpoint.unlink(missing_ok=True)


class _Keeper:
    """The first rank's duties between epochs."""

    def __init__(self, trainer: Trainer, folder: SeedFolder) -> None:
        self.trainer, self.folder = trainer, folder
        self.next_save = self.next_report = 0.0
        self.report()

    def after_epoch(self) -> None:
        trainer, now = self.trainer, time.perf_counter()
        done, every = len(trainer.history.epochs), trainer.train.checkpoint_every
        if done % every == 0 if every else now >= self.next_save:
            trainer.save(self.folder.checkpoint)
            self.next_save = now + _TIME_BETWEEN_SAVES * (time.perf_counter() - now)
        if now >= self.next_report or done == trainer.total_epochs:
            self.report()
            self.next_report = now + _SECONDS_BETWEEN_REPORTS

    def report(self) -> None:
        history, total = self.trainer.history, self.trainer.total_epochs
        done, spent = len(history.epochs), history.seconds["train"] + history.seconds["eval"]
        loss = sum(history.epochs[-1]["losses"].values()) if done else None
        val_auc = next((entry["val_auc"] for entry in reversed(history.epochs) if "val_auc" in entry), None)
        self.folder.write_progress(
            Progress(done, total, loss, val_auc, spent / done * (total - done) if done else None)
        )


@functools.cache
def _versions() -> dict[str, str]:
    libraries = ["torch", "torchvision", "timm", "accelerate", "ray", "numpy", "pillow"]
    return {
        "czsl-bench": __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in libraries},
    }


def circumstances(rank: Rank, seconds: dict[str, float]) -> dict[str, Any]:
    """The versions, hardware and times of a record."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    transformers = {"transformers": version("transformers")} if "transformers" in sys.modules else {}
    return {
        "versions": _versions() | transformers,
        "hardware": {
            "device": torch.cuda.get_device_name(rank.device) if rank.device.type == "cuda" else "cpu",
            "cpu": f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": rank.allotment.threads,
            "gpus": rank.allotment.gpus,
            "gpu_ids": list(rank.allotment.gpu_ids),
            "peak_memory": peak,
        },
        "times": {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            **{name: round(value, 3) for name, value in seconds.items()},
        },
    }
