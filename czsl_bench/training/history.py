"""The progress and results of a seed's training so far."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """The history is stored in each checkpoint. It has no random state, because no draw depends on an earlier epoch."""

    epochs: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    best_auc: float = -1.0
    stream: str | None = None  # a digest of the sample order
    resumed: list[int] = field(default_factory=list)
    restarted: str | None = None  # why the seed could not resume from its checkpoint
    reads: dict[str, str] = field(default_factory=dict)  # the files that the method opened and had not declared
    probe: dict[str, Any] | None = None
    parent_weights: str = ""  # a digest of the model that the seed started from
    weighted: bool = False  # whether the method has given sample weights in any epoch
    unrepeatable: list[str] = field(default_factory=list)  # the operations that have no deterministic kernel
    seconds: dict[str, float] = field(default_factory=lambda: {"steps": 0.0, "train": 0.0, "eval": 0.0})
