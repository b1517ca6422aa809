"""Optimisers, the schedule of their learning rates, and the moving average of the weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from czsl_bench.config.settings import Train
from czsl_bench.errors import UserError
from czsl_bench.model.module import Model

MAIN = "main"
_CLASSES = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def make_optimizers(model: Model, train: Train) -> dict[str, Optimizer]:
    """Returns the method's own optimisers by name, and the main optimiser for all other parameters."""
    own = model.method.own_optimizers(train.lr)
    if own and not model.owns_step:
        raise NotImplementedError("Nothing would step the optimisers of own_optimizers. Write an own_step too.")
    if MAIN in own:
        raise NotImplementedError(f"'{MAIN}' is the harness's optimiser. Use another name in own_optimizers.")
    groups = _groups(model, train, taken=set(parameters_of(*own.values())))
    return {MAIN: _optimizer(groups, train), **own} if groups else own


def _groups(model: Model, train: Train, taken: set[Tensor]) -> list[dict[str, Any]]:
    groups = [{"lr": train.lr, **group} for group in model.method.param_groups(train.lr)]
    if model.backbone is not None:
        groups.append({"params": model.backbone.parameters(), "lr": train.backbone_lr})
    groups = [{**g, "params": [p for p in g["params"] if p.requires_grad and p not in taken]} for g in groups]
    return [group for group in groups if group["params"]]


def _optimizer(groups: list[dict[str, Any]], train: Train) -> Optimizer:
    # The fused kernels assume that a gradient has its parameter's memory layout, which channels-last weights break.
    options: dict[str, Any] = {"fused": all(p.is_contiguous() for group in groups for p in group["params"])}
    if train.momentum:  # fused SGD cannot start the momentum of a parameter whose first gradient comes late
        options = {"momentum": train.momentum}
    return _CLASSES[train.optimizer](groups, lr=train.lr, weight_decay=train.weight_decay, **options)


class Schedule:
    """Scales each parameter group's learning rate. It depends only on the step number, so it has no state to save."""

    def __init__(self, optimizers: Mapping[str, Optimizer], train: Train, steps_in_an_epoch: int) -> None:
        self.optimizers = optimizers
        self.train = train
        self.steps_in_an_epoch = steps_in_an_epoch
        self.base_rates = self.last_rates = self._present_rates()

    def _present_rates(self) -> dict[str, list[float]]:
        return {name: [float(group["lr"]) for group in each.param_groups] for name, each in self.optimizers.items()}

    def factor(self, step: int) -> float:
        """Returns the factor on the learning rates at this step, counted from 0 over all epochs."""
        train = self.train
        warmup = math.ceil(train.warmup_epochs * self.steps_in_an_epoch)
        rising = min((step + 1) / warmup, 1.0) if warmup else 1.0
        if train.schedule == "cosine":
            falling_steps = max(train.epochs * self.steps_in_an_epoch - warmup, 1)
            return rising * (1 + math.cos(math.pi * max(step - warmup, 0) / falling_steps)) / 2
        epoch = step // self.steps_in_an_epoch
        return rising * train.lr_factor ** sum(milestone <= epoch for milestone in train.lr_milestones)

    def start_step(self, step: int) -> None:
        """Sets the learning rates for this step.

        Raises a UserError if that would overwrite a rate that the method has set and that no update has used yet.
        """
        for name, rates in self._present_rates().items():
            if rates != self.last_rates[name]:
                raise UserError(
                    f"The method changed the rate of its optimiser '{name}' between updates, and the schedule would "
                    "overwrite it. Use train.schedule or train.lr_milestones, or set the rate in every own_step, "
                    "before `update`."
                )
        factor = self.factor(step)
        for name, optimizer in self.optimizers.items():
            for group, rate in zip(optimizer.param_groups, self.base_rates[name], strict=True):
                group["lr"] = rate * factor
        self.note_rates()

    def note_rates(self) -> None:
        """Remembers the learning rates that an update has used. Call it at each update."""
        self.last_rates = self._present_rates()

    def rates(self, epoch: int) -> dict[str, float]:
        """Returns each group's learning rate in the last step of an epoch. The first epoch is number 1."""
        factor = self.factor(epoch * self.steps_in_an_epoch - 1)
        return {
            f"{name}-{index}": rate * factor
            for name, rates in self.base_rates.items()
            for index, rate in enumerate(rates)
        }


class MovingAverage:
    """An exponential moving average of the weights.

    Unlike torch's AveragedModel, it holds only the trained parameters, so it does not copy a frozen tower.
    """

    def __init__(self, model: nn.Module, decay: float, warms_up: bool) -> None:
        self.live = {name: p for name, p in model.named_parameters() if p.requires_grad and decay}
        self.averages: dict[str, Tensor] = {}
        self.decay = decay
        self.warms_up = warms_up
        self.steps = 0

    def update(self) -> None:
        """Moves the average towards the current weights. Call it after each step."""
        if not self.averages:
            self.load(self.live, 1)
            return
        # This is TensorFlow's warm-up. Without it, the average of a short training stays close to the first weights.
        decay = min(self.decay, (1 + self.steps) / (10 + self.steps)) if self.warms_up else self.decay
        get_ema_multi_avg_fn(decay)([self.averages[name] for name in self.live], list(self.live.values()), None)
        self.steps += 1

    def load(self, averages: Mapping[str, Tensor], steps: int) -> None:
        """Sets the averages, and the number of steps that they cover."""
        self.averages = {name: each.detach().to(self.live[name].device, copy=True) for name, each in averages.items()}
        self.steps = steps

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Temporarily gives the model the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self.averages.items():
            self.averages[name] = self.live[name].clone()
            self.live[name].copy_(average)


def split_state(optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns an optimiser's state for a checkpoint, as one dict of tensors and one dict of plain numbers."""
    flat = {
        f"{index}/{name}": value
        for index, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
        if value is not None
    }
    tensors = {key: value for key, value in flat.items() if isinstance(value, Tensor)}
    return tensors, {key: value for key, value in flat.items() if key not in tensors}


def load_state(optimizer: Optimizer, flat: Mapping[str, Any]) -> None:
    """Loads the two dicts from `split_state`, merged into one, into an optimiser."""
    state: dict[int, dict[str, Any]] = {}
    for key, value in flat.items():
        index, _, name = key.partition("/")
        state.setdefault(int(index), {})[name] = value
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
