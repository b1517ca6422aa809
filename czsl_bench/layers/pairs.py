"""Tables with a value for each pair, reproducible random draws of pairs, and the feasibility of pairs."""

from typing import Literal

import torch
from torch import Tensor

from czsl_bench.api import Batch, Task
from czsl_bench.layers.modules import cosines


def pair_table(task: Task, pairs: Tensor, values: Tensor, default: float) -> Tensor:
    """Returns an [attributes, objects] table with a value for each pair.

    Args:
        task: The task, which gives the size of the table.
        pairs: The [P, 2] indices of the pairs that have their own value.
        values: The [P] values of those pairs.
        default: The value of all other pairs.
    """
    table = values.new_full((len(task.attrs), len(task.objs)), default)
    table[pairs[:, 0], pairs[:, 1]] = values
    return table


def other_pairs(batch: Batch, seen_count: int, count: int = 1) -> Tensor:
    """Draws negative pairs: seen pairs other than each sample's own, uniformly and with replacement.

    Args:
        batch: The training batch.
        seen_count: The number of seen pairs.
        count: The number of pairs to draw for each sample.

    Returns:
        The [B, count] indices into `Task.seen`.
    """
    steps = 1 + (batch.uniform("other pairs", count) * (seen_count - 1)).long()
    return (batch.pair[:, None] + steps) % seen_count


def choose(batch: Batch, role: str, weights: Tensor) -> Tensor:
    """Draws one of N choices for each sample, with probabilities that are proportional to `weights`.

    Args:
        batch: The training batch.
        role: A name for the purpose of the draw, as in `Batch.uniform`.
        weights: The [B, N] non-negative weights.

    Returns:
        The [B] indices of the choices. A sample whose weights are all zero gets the index 0.
    """
    edges = weights.double().cumsum(dim=1)
    return (edges > batch.uniform(role) * edges[:, -1:]).byte().argmax(dim=1)


@torch.no_grad()
def feasibility(attr_vectors: Tensor, obj_vectors: Tensor, seen: Tensor) -> Tensor:
    """Returns CompCos' feasibility score of each pair, which says how similar the pair is to the seen pairs.

    The score is the mean of two cosine similarities. One is between the pair's object and the most similar object that
    was seen with its attribute. The other is between its attribute and the most similar attribute that was seen with
    its object.

    Args:
        attr_vectors: The [attributes, width] vectors of the attributes.
        obj_vectors: The [objects, width] vectors of the objects.
        seen: The [S, 2] indices of the seen pairs.

    Returns:
        The [attributes, objects] scores. Seen pairs get infinity.
    """

    def best_similarity(vectors: Tensor, companions: Tensor, owners: Tensor, owner_count: int) -> Tensor:
        similarity = cosines(vectors, vectors)[companions]
        best = similarity.new_full((owner_count, len(vectors)), -1)
        return best.scatter_reduce(0, owners[:, None].expand_as(similarity), similarity, "amax")

    attr, obj = seen.unbind(1)
    by_obj = best_similarity(obj_vectors, obj, attr, len(attr_vectors))
    by_attr = best_similarity(attr_vectors, attr, obj, len(obj_vectors))
    scores = (by_obj + by_attr.T) / 2
    return scores.index_put_((attr, obj), scores.new_full((), torch.inf))


def feasibility_thresholds(scores: Tensor, count: int | Literal["authors"]) -> list[float]:
    """Returns feasibility thresholds for `Method.options`, in increasing order.

    Args:
        scores: The [attributes, objects] table from `feasibility`.
        count: The largest number of thresholds. Each one drops an equal further fraction of the unseen pairs.
            `"authors"` gives 50 thresholds, evenly spaced from the lowest feasibility of an unseen pair to the highest,
            as the authors of CompCos use.
    """
    levels = scores[scores.isfinite()].unique()
    if count == "authors":
        ends = levels.double().cpu()
        return torch.linspace(ends[0], ends[-1], 50, dtype=torch.float64).unique().tolist() if len(ends) else []
    cuts = sorted({len(levels) * step // (count + 1) for step in range(1, count + 1)} - {0})
    # A threshold lies halfway between two scores, so that rounding on another device does not change what is dropped.
    return [float(levels[cut - 1] + levels[cut]) / 2 for cut in cuts]
