"""Sends a seed's settings and curves to TensorBoard or Weights & Biases, through Accelerate's trackers."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from czsl_bench.config.validation import flatten
from czsl_bench.errors import UserError
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.files import write_atomically
from czsl_bench.records.result_set import ResultSet
from czsl_bench.training.trainer import Callback, Trainer


class TrackerCallback(Callback):
    """Logs each epoch as one step. After resuming, it also logs the earlier epochs, so that the curves are complete."""

    def __init__(self, trackers: list[GeneralTracker]) -> None:
        self.trackers = trackers

    def on_train_start(self, trainer: Trainer) -> None:
        for entry in trainer.history.epochs:
            self._log_epoch(trainer, entry)

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._log_epoch(trainer, trainer.history.epochs[-1])

    def log_chosen(self, val: Mapping[str, float], epoch: int | None, last_epoch: int) -> None:
        """Logs all val metrics of the selected checkpoint. Test is left out, so that nobody selects by it."""
        self._log(_under("chosen", {"epoch": epoch or 0, **{f"val_{key}": val[key] for key in val}}), last_epoch)

    def _log_epoch(self, trainer: Trainer, entry: Mapping[str, Any]) -> None:
        values = {
            **_under("loss", {"total": sum(entry["losses"].values()), **entry["losses"]}),
            **_under("method", {name: x for name, x in entry.get("logged", {}).items() if x is not None}),
            **_under("lr", trainer.schedule.rates(entry["epoch"])),
        }
        if "val_auc" in entry:
            values[f"val/{trainer.experiment.run.headline_metric.key()}"] = entry["val_auc"]
        self._log(values, entry["epoch"])

    def _log(self, values: Mapping[str, float], step: int) -> None:
        for tracker in self.trackers:
            # A resumed W&B run already has the earlier steps.
            if tracker.name != "wandb" or step >= tracker.tracker.step:
                tracker.log(dict(values), step=step)


def _under(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


@contextmanager
def tracking(experiment: ExperimentSpec, seed: int, folder: Path, names: Iterable[str]) -> Iterator[TrackerCallback]:
    """Starts the named trackers, yields their callback, and finishes them at the end.

    `folder` is the folder of the seed or the trial. The name of its parent folder becomes the W&B group.
    """
    run = experiment.run
    values = {
        "method": run.method,
        "dataset": run.dataset,
        "variant": run.variant or "",
        "id": run.identity(),
        "seed": seed,
    }
    settings = flatten(ResultSet(run.identity(), run).settings)
    values |= {key: x if isinstance(x, int | float | str) else json.dumps(x) for key, x in settings.items()}
    values["method_name"] = values.pop("method")  # W&B reads `method.scale` as a key within `method`
    with ExitStack() as stack:
        trackers = []
        for name in names:
            tracker = _tensorboard(folder) if name == "tensorboard" else _wandb(folder, run.dataset)
            stack.push(lambda kind, *_, tracker=tracker: _finish(tracker, failed=kind is not None))
            if name == "tensorboard":  # Accelerate's own call would add two empty runs beside this one
                tracker.tracker.add_hparams(
                    values, {f"chosen/val_{run.headline_metric.key()}": float("nan")}, run_name="."
                )
            else:
                tracker.store_init_configuration(values)
            trackers.append(tracker)
        yield TrackerCallback(trackers)


def _tensorboard(folder: Path) -> GeneralTracker:
    # An earlier attempt may have logged epochs after its last checkpoint.
    shutil.rmtree(folder / "tensorboard", ignore_errors=True)
    tracker = TensorBoardTracker("tensorboard", folder)
    tracker.start()
    return tracker


def _wandb(folder: Path, dataset: str) -> GeneralTracker:
    import wandb

    kept = folder / "wandb-id"
    if not kept.exists():
        write_atomically(kept, uuid.uuid4().hex[:12])
    group = f"{dataset}/{folder.parent.name}"
    options = {"id": kept.read_text(), "resume": "allow", "group": group, "name": f"{group}/{folder.name}"}
    # If W&B captured the console, it would delay pdb's prompt and upload the method's prints.
    settings = wandb.Settings(console="off", silent=True)
    project = os.environ.get("WANDB_PROJECT", "czsl-bench")
    tracker = WandBTracker(project, dir=str(folder), settings=settings, **options)
    try:
        tracker.start()
    except wandb.Error as error:
        raise UserError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    return tracker


def _finish(tracker: GeneralTracker, failed: bool) -> None:
    if failed and tracker.name == "wandb":
        tracker.tracker.finish(exit_code=1)
    else:
        tracker.finish()
