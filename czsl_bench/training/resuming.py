"""Saves and loads a seed's checkpoint, and decides when a seed cannot resume and must start again."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

from torch import Tensor, nn

from czsl_bench.errors import list_names
from czsl_bench.files import digest
from czsl_bench.model import checkpoints
from czsl_bench.model.module import Model
from czsl_bench.runtime.rank import Rank
from czsl_bench.training.history import History
from czsl_bench.training.method_state import Changes, MethodState
from czsl_bench.training.optimizers import MAIN, load_state, split_state
from czsl_bench.training.step import Optimization


class Resumable(Protocol):
    """The parts of a Trainer that a checkpoint holds."""

    model: Model
    rank: Rank
    history: History
    optimization: Optimization
    method_state: MethodState
    best_weights: dict[str, Tensor]
    trainable: dict[str, nn.Parameter]  # the parameters that were not frozen when the method was built
    differs_by_rank: list[str]
    steps: list[Any]
    total_epochs: int


def save_checkpoint(trainer: Resumable, path: Path) -> None:
    """Saves everything that is needed to resume training after the current epoch."""
    changes = trainer.method_state.changes()
    scaler = trainer.rank.accelerator.scaler
    groups = {
        "weights": trainer.model.state_dict(),
        "best": trainer.best_weights,
        "average": trainer.optimization.average.averages,
        "state": changes.tensors,
    }
    numbers = {}
    for name, optimizer in trainer.optimization.optimizers.items():
        groups[_group_of(name)], numbers[name] = split_state(optimizer)
    notes = {
        "history": asdict(trainer.history),
        "scaler": scaler and scaler.state_dict(),
        "optimizers": numbers,
        "state": changes.values,
        "unsaveable": changes.unsaveable,
        "differs_by_rank": trainer.differs_by_rank,
        "frozen": [name for name, parameter in trainer.trainable.items() if not parameter.requires_grad],
    }
    checkpoints.save(path, groups, notes)


def save_finished(trainer: Resumable, path: Path) -> None:
    """Saves a smaller checkpoint after the last epoch, when only the selected weights are still needed."""
    groups = {"weights": trainer.best_weights, "best": trainer.best_weights}
    checkpoints.save(path, groups, {"history": asdict(trainer.history), "scaler": None})


def resume(trainer: Resumable, path: Path) -> None:
    """Loads a checkpoint into a new trainer.

    If resuming could give another result than uninterrupted training, nothing is loaded, and
    `trainer.history.restarted` holds the reason.
    """
    groups, notes = checkpoints.load(path)
    history = History(**notes["history"])
    trainer.history.restarted = _why_not_resumable(notes, trainer.history.parent_weights)
    if trainer.history.restarted:
        return
    trainer.model.load_state_dict(groups["weights"])
    trainer.method_state.restore(notes.get("state", {}), groups.get("state", {}))
    for name in notes.get("frozen", []):
        trainer.trainable[name].requires_grad_(False)
    trainer.optimization.average.load(groups.get("average", {}), len(history.epochs) * len(trainer.steps))
    for name, optimizer in trainer.optimization.optimizers.items():
        load_state(optimizer, groups.get(_group_of(name), {}) | notes["optimizers"].get(name, {}))
    if notes["scaler"] and trainer.rank.accelerator.scaler:
        trainer.rank.accelerator.scaler.load_state_dict(notes["scaler"])
    history.resumed.append(len(history.epochs))
    history.probe = trainer.history.probe
    history.parent_weights = trainer.history.parent_weights
    trainer.best_weights = groups.get("best", {})
    trainer.history = history


def _why_not_resumable(notes: Mapping[str, Any], parent_weights: str) -> str | None:
    if notes["history"].get("parent_weights", parent_weights) != parent_weights:
        return "its parent has been trained again since its checkpoint"
    if names := notes.get("unsaveable"):
        return f"a checkpoint cannot hold {list_names(names, 4)}. Keep such state in tensors, numbers, lists or dicts"
    if names := notes.get("differs_by_rank"):
        return f"each rank had its own value of {list_names(names, 4)}. Keep such state in a buffer, which ranks share"
    return None


def fingerprints(changes: Changes) -> dict[str, str]:
    """Returns a digest of each changed variable, by which ranks can compare their state."""
    return {name: digest(json.dumps(changes.values.get(name))) for name in changes.names}


def _group_of(optimizer: str) -> str:
    return "optimizer" if optimizer == MAIN else f"optimizer {quote(optimizer, safe='')}"
