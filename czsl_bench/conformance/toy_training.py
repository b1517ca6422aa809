"""Trains a method on the toy task, with the same training step that `run` uses."""

import math
from collections.abc import Iterator

import torch

from czsl_bench.api import Batch, Partner
from czsl_bench.conformance.toy_task import SHORT_RUN, ToyTask
from czsl_bench.errors import UserError
from czsl_bench.model.building import seed_everything
from czsl_bench.model.module import Model
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.training.step import Optimization, train_step
from czsl_bench.training.step.shards import step_shards

_SIMPLE_TRAINING = {"micro_batch": 0, "compile": False, "ema": 0.0, "precision": "fp32"}


def steps(task: ToyTask, model: Model, count: int, size: int | None = None, partners: bool = True) -> Iterator[float]:
    """Takes `count` steps on batches of `size` images, and yields the loss of each step.

    Each step counts as an epoch, so that behaviour that depends on the epoch is tested too. If `partners` is
    false, no image has a partner.
    """
    if not model.takes_steps:
        task.study(model, 0)
        return
    size = size or len(task.pair)
    train = task.model_spec.settings.train.model_copy(update={**_SIMPLE_TRAINING, "batch_size": size})
    optimization = Optimization(model, train, Rank(TrialResources()))
    (shards,) = step_shards(size, train, 0, 1)
    for step in range(count):
        seed_everything("check", step)
        task.study(model, min(step, SHORT_RUN))
        model.train().method.start_epoch(min(step, SHORT_RUN))
        batch = task.batch(step, size)
        try:
            train_step(optimization, shards, [batch if partners else _without_partners(batch)])
        except RuntimeError as error:
            if "does not require grad and does not have a grad_fn" not in str(error):
                raise
            raise UserError("No loss depends on a parameter. Look for detach(), item() or no_grad.") from None
        losses = {name: total / weight for name, (total, weight) in optimization.losses.read().items()}
        if not losses:
            raise UserError("own_step made no update. Call update(losses) in it.")
        if broken := [name for name, loss in losses.items() if not math.isfinite(loss)]:
            raise UserError(
                f"The loss '{broken[0]}' is NaN or infinite at step {step + 1}. Look for a division by zero, the "
                "root or logarithm of zero, or a mean over no samples (layers.masked_mean is safe)."
            )
        yield sum(losses.values())


def _without_partners(batch: Batch) -> Batch:
    itself = Partner(batch.x, batch.attr, batch.obj, torch.zeros_like(batch.attr, dtype=torch.bool))
    return batch._replace(same_attr=batch.same_attr and itself, same_obj=batch.same_obj and itself)


def trained(task: ToyTask) -> Model:
    """Returns a new model that has been trained for a few steps."""
    model = task.build()
    list(steps(task, model, SHORT_RUN))
    return model
