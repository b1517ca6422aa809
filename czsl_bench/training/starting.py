"""Prepares a method for training: lets it study the training set, and loads its parent experiment's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from czsl_bench.api import TrainingSet
from czsl_bench.errors import UserError, list_names
from czsl_bench.model.module import Model


@torch.no_grad()
def study(model: Model, training: TrainingSet, epoch: int) -> Tensor | None:
    """Calls the method's `study`, and returns its checked sample weights for the epoch, or None if it has none."""
    model.eval().method.study(training, epoch)
    weights = model.method.sample_weights(training, epoch)
    if weights is None:
        return None
    weights = torch.as_tensor(weights).detach().cpu().double()
    are_usable = weights.isfinite().all() and (weights >= 0).all() and weights.sum() > 0
    if weights.shape != training.pair.shape or not are_usable:
        raise UserError(
            f"sample_weights must give a number for each of the {len(training.pair)} training images: finite, not "
            "negative, and not all zero."
        )
    return weights


def start_from(model: Model, saved: Mapping[str, Tensor], parent_had_a_tower: bool) -> list[str]:
    """Loads a parent's tensors by name, and returns the names of those that this method does not have."""
    own = model.state_dict()
    unused = sorted(saved.keys() - own.keys())
    if unused and parent_had_a_tower:  # adapters can have any name, so any unused tensor could be one
        raise UserError(
            "The parent in train.init_from adapted the backbone, and this method has no place for "
            f"{list_names(unused, 3)}. "
            "Give it all of the parent's adapters and layers, for example by subclassing the parent."
        )
    if lost := [name for name in unused if name.startswith("backbone.")]:
        raise UserError(
            f"The parent in train.init_from trained {list_names(lost, 3)} in the backbone, and this method does not. "
            "Set protocol.finetune to true here too."
        )
    if unlike := [name for name in saved.keys() & own.keys() if saved[name].shape != own[name].shape]:
        raise UserError(
            f"The parent in train.init_from has other shapes for {list_names(sorted(unlike), 3)}. Use the same widths."
        )
    if len(unused) == len(saved):
        raise UserError(
            "The parent in train.init_from shares no tensor's name with this method. "
            f"It has: {list_names(unused, 5) or 'none'}."
        )
    model.load_state_dict({name: saved.get(name, tensor) for name, tensor in own.items()})
    return unused
