"""Small networks and functions that several methods share."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Task

_HEAD_WIDTH = 64


class Words(nn.Module):
    """Trainable copies of the protocol's word vectors."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.attrs = nn.Parameter(task.attr_vectors.clone())
        self.objs = nn.Parameter(task.obj_vectors.clone())
        self.width = task.attr_vectors.shape[1]

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        return self.attrs.index_select(0, pairs[:, 0]), self.objs.index_select(0, pairs[:, 1])


class PairLinear(nn.Module):
    """Linear([e_a; e_o]), computed once for each word and not once for each pair."""

    def __init__(self, word_width: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * word_width, width, bias=bias)

    def forward(self, words: Words, pairs: Tensor) -> Tensor:
        for_attr, for_obj = self.linear.weight.chunk(2, dim=1)
        attrs, objs = F.linear(words.attrs, for_attr, self.linear.bias), F.linear(words.objs, for_obj)
        return attrs.index_select(0, pairs[:, 0]) + objs.index_select(0, pairs[:, 1])


def mlp(inputs: int, hidden: int, outputs: int, dropout: float) -> nn.Sequential:
    """The field's usual embedder: Linear, LayerNorm, ReLU, dropout, Linear."""
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, outputs)
    )


def head_count(width: int) -> int:
    """The attention heads for this width, as CLIP has them."""
    return width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1


class FeedForward(nn.Module):
    """A LayerNorm, then CLIP's MLP."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        # u sigmoid(1.702 u) is silu(1.702 u) / 1.702. Scaling the narrow tensors saves two passes over the wide one.
        scaled = F.linear(1.702 * self.norm(x), self.up.weight, 1.702 * self.up.bias)
        return self.down.bias.add(F.linear(self.dropout(F.silu(scaled)), self.down.weight), alpha=1 / 1.702)


def cosines(rows: Tensor, columns: Tensor) -> Tensor:
    return F.normalize(rows, dim=1) @ F.normalize(columns, dim=1).T


def triplet(anchor: Tensor, positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """[B]: max(0, |anchor - positive| - |anchor - negative| + margin)."""
    return F.relu((anchor - positive).norm(dim=1) - (anchor - negative).norm(dim=1) + margin)


def lr_groups(method: nn.Module, lr: float, own_rates: dict[nn.Module, float]) -> list[dict[str, Any]]:
    """Optimiser groups: some modules at rates of their own, and all the rest at `lr`."""
    special = {parameter for module in own_rates for parameter in module.parameters()}
    rest = [parameter for parameter in method.parameters() if parameter not in special]
    own = [{"params": list(module.parameters()), "lr": rate} for module, rate in own_rates.items()]
    return [{"params": rest, "lr": lr}, *own]
