"""Tables over pairs, keyed draws of pairs, and feasibility."""

from typing import Literal

import torch
from torch import Tensor

from czsl_bench.api import Batch, Task
from czsl_bench.layers.modules import cosines


def pair_table(task: Task, pairs: Tensor, values: Tensor, default: float) -> Tensor:
    """[attrs, objs], holding `values` at `pairs` and `default` elsewhere."""
    table = values.new_full((len(task.attrs), len(task.objs)), default)
    table[pairs[:, 0], pairs[:, 1]] = values
    return table


def other_pairs(batch: Batch, seen_count: int, count: int = 1) -> Tensor:
    """[B, count] rows of Task.seen other than each sample's own, drawn uniformly with replacement."""
    steps = 1 + (batch.uniform("other pairs", count) * (seen_count - 1)).long()
    return (batch.pair[:, None] + steps) % seen_count


def choose(batch: Batch, role: str, weights: Tensor) -> Tensor:
    """[B]: a column of `weights` [B, N] for each sample, drawn in proportion. A row of zeros gives column 0."""
    edges = weights.double().cumsum(dim=1)
    return (edges > batch.uniform(role) * edges[:, -1:]).byte().argmax(dim=1)


@torch.no_grad()
def feasibility(attr_vectors: Tensor, obj_vectors: Tensor, seen: Tensor) -> Tensor:
    """[attrs, objs]: CompCos' r for the unseen pairs, and infinity for the seen ones."""

    def likest_companion(vectors: Tensor, companions: Tensor, owners: Tensor, owner_count: int) -> Tensor:
        likeness = cosines(vectors, vectors)[companions]
        best = likeness.new_full((owner_count, len(vectors)), -1)
        return best.scatter_reduce(0, owners[:, None].expand_as(likeness), likeness, "amax")

    attr, obj = seen.unbind(1)
    by_obj = likest_companion(obj_vectors, obj, attr, len(attr_vectors))
    by_attr = likest_companion(attr_vectors, attr, obj, len(obj_vectors))
    scores = (by_obj + by_attr.T) / 2
    return scores.index_put_((attr, obj), scores.new_full((), torch.inf))


def feasibility_thresholds(scores: Tensor, count: int | Literal["authors"]) -> list[float]:
    """So many thresholds that drop evenly growing shares of the unseen pairs, from a table made by `feasibility`.

    The "authors" take 50, evenly spaced from the lowest feasibility of an unseen pair to the highest.
    """
    levels = scores[scores.isfinite()].unique()
    if count == "authors":
        ends = levels.double().cpu()
        return torch.linspace(ends[0], ends[-1], 50, dtype=torch.float64).unique().tolist() if len(ends) else []
    cuts = sorted({len(levels) * step // (count + 1) for step in range(1, count + 1)} - {0})
    # Halfway between two levels, so that rounding on another device moves no pair across.
    return [float(levels[cut - 1] + levels[cut]) / 2 for cut in cuts]
