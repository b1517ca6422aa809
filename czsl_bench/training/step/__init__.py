"""Runs one training step: the standard step, or a method's `own_step`."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from czsl_bench.api import Batch
from czsl_bench.config.settings import Train
from czsl_bench.errors import UserError, suggestion
from czsl_bench.model.module import Model, checked_losses
from czsl_bench.runtime.heartbeat import beat
from czsl_bench.runtime.rank import Rank
from czsl_bench.training.optimizers import MAIN, MovingAverage, make_optimizers, parameters_of
from czsl_bench.training.repeatability import repeat_attention
from czsl_bench.training.sampler import Shard
from czsl_bench.training.step.compiled import CompiledForward
from czsl_bench.training.step.totals import Totals


class _SummedLosses(nn.Module):
    """Returns the sum of a model's losses, and the detached losses by name. This is the module that DDP wraps."""

    def __init__(self, model: Model, anchored: bool) -> None:
        super().__init__()
        self.model = model
        # The anchor gives every loss a parameter. Without one, a rank whose loss reaches no parameter would skip DDP's
        # synchronisation, and the other ranks would wait forever.
        self.anchor = nn.Parameter(torch.zeros(())) if anchored else None

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.model(batch)
        total = functools.reduce(torch.add, losses.values())
        if self.anchor is not None:
            total = total + 0 * self.anchor
        return total, {name: loss.detach() for name, loss in losses.items()}


class Optimization:
    """A model with its optimisers and its moving average, prepared by Accelerate."""

    def __init__(self, model: Model, train: Train, rank: Rank) -> None:
        if model.owns_step and train.micro_batch:
            raise UserError("A method that owns its step gets whole batches. Set train.micro_batch to 0.")
        self.model = model
        self.train = train
        self.rank = rank
        self.losses = Totals()
        self.logged = Totals()
        self.average = MovingAverage(model, train.ema, train.ema_warmup)
        self.attends: bool | None = None  # whether this epoch's steps have fused attention on a GPU
        self.on_update: Callable[[], None] = lambda: None
        self.compiled = CompiledForward.install(model, train, rank.device) if train.compile else None
        optimizers = make_optimizers(model, train)
        summed = _SummedLosses(model, anchored=rank.count > 1).to(rank.device)
        # DDP expects one backward pass for each forward pass, but `own_step` may make several.
        self.wrapped: nn.Module = summed if model.owns_step or not optimizers else rank.accelerator.prepare(summed)
        self.optimizers: dict[str, Optimizer] = {
            name: rank.accelerator.prepare(optimizer) for name, optimizer in optimizers.items()
        }

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Computes the gradients of a loss, with deterministic attention on a GPU."""
        # Searching each step's graph for attention would slow a small model, so we stop if the epoch's first step has
        # none. The updates of `own_step` can have different graphs, so those are always searched.
        if self.attends is not False or self.model.owns_step:
            self.attends = (loss.is_cuda and repeat_attention(loss)) or bool(self.attends)
        self.rank.accelerator.backward(loss, **options)

    def descend(self, optimizer: Optimizer) -> None:
        """Clips the gradients if train.clip_norm is set, and makes one optimiser step."""
        if self.train.clip_norm:
            self.rank.accelerator.unscale_gradients(optimizer)
            nn.utils.clip_grad_norm_(parameters_of(optimizer), self.train.clip_norm)
        optimizer.step()
        self.on_update()


def train_step(optimization: Optimization, shards: list[Shard], batches: Iterable[Batch]) -> None:
    """Makes one update from one global batch. It takes one micro-batch from `batches` for each of `shards`."""
    model = optimization.model
    accelerator = optimization.rank.accelerator
    images = sum(shard.batch_size for shard in shards)
    step_precision = _tensor_float_32 if optimization.train.precision == "tf32" else nullcontext
    # Reading a batch may run the frozen backbone, so it must happen outside the step's precision.
    for shard, batch in zip(shards, batches, strict=False):  # `batches` also holds the batches of later steps
        with step_precision():
            if model.owns_step:
                _own_step(optimization, shard, batch)
            else:
                if shard is shards[0]:
                    optimization.optimizers[MAIN].zero_grad()
                with nullcontext() if shard is shards[-1] else accelerator.no_sync(optimization.wrapped):
                    total, losses = optimization.wrapped(batch)
                    optimization.backward(shard.weight * (shard.batch_size / images) * total)
                optimization.losses.add(losses, shard.weight * shard.batch_size)
        optimization.logged.add(model.take_logged(), shard.weight * shard.batch_size)
        beat()
    if not model.owns_step:
        with step_precision():
            optimization.descend(optimization.optimizers[MAIN])
    with torch.no_grad():
        model.method.after_step()
    optimization.logged.add(model.take_logged(), images)
    optimization.average.update()


def _own_step(optimization: Optimization, shard: Shard, batch: Batch) -> None:
    model = optimization.model
    rank = optimization.rank

    def update(losses: dict[str, Tensor], optimizer: str = MAIN) -> None:
        if optimizer not in optimization.optimizers:
            raise NotImplementedError(
                f"update names no optimiser '{optimizer}'. {suggestion(optimizer, optimization.optimizers)}"
            )
        chosen = optimization.optimizers[optimizer]
        trained = [parameter for parameter in parameters_of(chosen) if parameter.requires_grad]
        with torch.autocast(rank.device.type, enabled=False):
            chosen.zero_grad()
            # The graph is kept, as a later update may share part of it.
            total = shard.weight * functools.reduce(torch.add, checked_losses(losses).values())
            optimization.backward(total, inputs=trained, retain_graph=True)
            if rank.count > 1:
                _average_gradients(trained, rank.count)
            optimization.descend(chosen)
        torch.clear_autocast_cache()  # it holds the weights from before this update
        optimization.losses.add(losses, shard.weight * shard.batch_size)

    with rank.accelerator.autocast():
        model.method.own_step(model.with_features(batch), update)


def _average_gradients(parameters: list[Tensor], ranks: int) -> None:
    """Averages the gradients over the ranks. As in DDP, a parameter that no rank has used gets no gradient."""
    used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=parameters[0].device)
    distributed.all_reduce(used)
    parameters = [parameter for parameter, users in zip(parameters, used.tolist(), strict=True) if users]
    if parameters:
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]) / ranks
        distributed.all_reduce(flat)
        for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))


@contextmanager
def _tensor_float_32() -> Iterator[None]:
    """Allows TF32 during a step only, so that a frozen backbone's features and the scores stay in full precision."""
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
