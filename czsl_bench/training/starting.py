"""What a method starts an epoch from, beyond its own weights: the training set, and another row's model."""

from pathlib import Path

import torch
from torch import Tensor

from czsl_bench.api import TrainingSet
from czsl_bench.errors import UserError, some
from czsl_bench.model import checkpoints
from czsl_bench.model.module import Model


@torch.no_grad()
def study(model: Model, training: TrainingSet, epoch: int) -> Tensor | None:
    """Returns the method's weights for the epoch's images, if it has any."""
    model.eval().method.study(training, epoch)
    if (weights := model.method.sample_weights(training, epoch)) is None:
        return None
    weights = torch.as_tensor(weights).detach().cpu().double()
    if weights.shape != training.pair.shape or not (weights.isfinite().all() and weights.min() >= 0 < weights.sum()):
        raise UserError(
            f"sample_weights must give a number for each of the {len(training.pair)} training images: finite, not "
            "negative, and not all zero."
        )
    return weights


def start_from(model: Model, path: Path) -> list[str]:
    """Takes over a saved model's tensors by their names. Returns those that this method has no place for."""
    saved, own = checkpoints.load_model(path)[0], model.state_dict()
    spare = sorted(saved.keys() - own.keys())
    if lost := [name for name in spare if name in model.frozen_keys or name.startswith("backbone.")]:
        raise UserError(f"The row of train.init_from trained {some(lost, 3)} in the backbone. Train that here too.")
    if unlike := [name for name in saved.keys() & own.keys() if saved[name].shape != own[name].shape]:
        raise UserError(f"The row of train.init_from has other shapes for {some(sorted(unlike), 3)}. Use its widths.")
    if len(spare) == len(saved):
        raise UserError(
            f"The row of train.init_from shares no tensor's name with this method. It has: {some(spare, 5) or 'none'}."
        )
    model.load_state_dict({name: saved.get(name, tensor) for name, tensor in own.items()})
    return spare
