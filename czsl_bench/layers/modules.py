"""Small networks and functions that several methods share."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Task

_HEAD_WIDTH = 64


class Words(nn.Module):
    """Trainable copies of the task's word vectors.

    Attributes:
        attrs: The [attributes, width] vectors of the attributes.
        objs: The [objects, width] vectors of the objects.
        width: The length of a word vector.
    """

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.attrs = nn.Parameter(task.attr_vectors.clone())
        self.objs = nn.Parameter(task.obj_vectors.clone())
        self.width = task.attr_vectors.shape[1]

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the [P, width] attribute vectors and the [P, width] object vectors of [P, 2] pairs."""
        return self.attrs.index_select(0, pairs[:, 0]), self.objs.index_select(0, pairs[:, 1])


class PairLinear(nn.Module):
    """A linear layer on the concatenated word vectors of a pair. It is computed once for each word, not for each pair.

    Args:
        word_width: The length of one word vector.
        width: The length of the output.
        bias: Whether the layer has a bias.
    """

    def __init__(self, word_width: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * word_width, width, bias=bias)

    def forward(self, words: Words, pairs: Tensor) -> Tensor:
        """Returns the [P, width] outputs for [P, 2] pairs."""
        for_attr, for_obj = self.linear.weight.chunk(2, dim=1)
        attrs = F.linear(words.attrs, for_attr, self.linear.bias)
        objs = F.linear(words.objs, for_obj)
        return attrs.index_select(0, pairs[:, 0]) + objs.index_select(0, pairs[:, 1])


def mlp(inputs: int, hidden: int, outputs: int, dropout: float) -> nn.Sequential:
    """Returns the two-layer MLP that most CZSL methods use: Linear, LayerNorm, ReLU, Dropout, Linear.

    Args:
        inputs: The width of the input.
        hidden: The width of the hidden layer.
        outputs: The width of the output.
        dropout: The dropout probability after the hidden layer.
    """
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, outputs)
    )


def head_count(width: int) -> int:
    """Returns the number of attention heads, as in CLIP: width / 64, or 1 if 64 does not divide it."""
    return width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1


class FeedForward(nn.Module):
    """A LayerNorm followed by CLIP's MLP: Linear, QuickGELU, Dropout, Linear. It has no residual connection.

    Args:
        width: The width of the input and the output. The hidden layer is four times as wide.
        dropout: The dropout probability after the hidden layer.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Maps [..., width] inputs to outputs of the same shape."""
        # QuickGELU(u) = u * sigmoid(1.702 u) = silu(1.702 u) / 1.702. Scaling the layer's input and output, and not the
        # wider hidden tensor, saves two passes over that tensor.
        scaled = F.linear(1.702 * self.norm(x), self.up.weight, 1.702 * self.up.bias)
        return self.down.bias.add(F.linear(self.dropout(F.silu(scaled)), self.down.weight), alpha=1 / 1.702)


def cosines(rows: Tensor, columns: Tensor) -> Tensor:
    """Returns the [R, C] cosine similarities between [R, width] vectors and [C, width] vectors."""
    return F.normalize(rows, dim=1) @ F.normalize(columns, dim=1).T


def triplet(anchor: Tensor, positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """Returns the [B] triplet losses `max(0, |anchor - positive| - |anchor - negative| + margin)`.

    The three tensors are [B, width], and the distances are Euclidean.
    """
    return F.relu((anchor - positive).norm(dim=1) - (anchor - negative).norm(dim=1) + margin)


def lr_groups(method: nn.Module, lr: float, own_rates: dict[nn.Module, float]) -> list[dict[str, Any]]:
    """Returns parameter groups for `Method.param_groups`, in which some modules have their own learning rates.

    Args:
        method: The whole method.
        lr: The learning rate of all parameters that are not in `own_rates`.
        own_rates: The learning rate of each module that needs its own.
    """
    special = {parameter for module in own_rates for parameter in module.parameters()}
    rest = [parameter for parameter in method.parameters() if parameter not in special]
    own = [{"params": list(module.parameters()), "lr": rate} for module, rate in own_rates.items()]
    return [{"params": rest, "lr": lr}, *own]
