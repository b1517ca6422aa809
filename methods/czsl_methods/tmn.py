"""TMN: Purushwalkam, Nickel, Gupta and Ranzato, "Task-Driven Modular Networks", ICCV 2019.

An image passes through three layers of small modules to give one score. A pair's words set the gates between the
layers.
"""

from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Sizes, Task
from czsl_bench.layers import PairLinear, Words, lr_groups, on_host, other_pairs

# The number of (image, pair) combinations that are scored together at test time. Each takes about 12 kB.
COUPLES_AT_ONCE = 2048
COUPLES_AT_ONCE_ON_A_GPU = 131072


class Modules(nn.Module):
    """One layer of parallel modules. Each module is BatchNorm, Linear, BatchNorm, ReLU.

    The input and the output both have the shape [N, modules, width].
    """

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        bound = width**-0.5  # the same initialisation as nn.Linear
        self.norm_in = nn.BatchNorm1d(count * width)
        self.weight = nn.Parameter(torch.empty(count, width, width).uniform_(-bound, bound))
        self.norm_out = nn.BatchNorm1d(count * width)  # this would cancel a bias, so the linear layer has none

    def forward(self, mixes: Tensor) -> Tensor:
        by_module = self.norm_in(mixes.flatten(1)).view_as(mixes).transpose(0, 1)
        outputs = torch.bmm(by_module, self.weight).transpose(0, 1).flatten(1)
        return self.norm_out(outputs).relu_().view_as(mixes)


class GateNetwork(nn.Module):
    """Computes the gates between the layers of modules from a pair's word vectors."""

    def __init__(self, word_width: int, width: int, modules: int) -> None:
        super().__init__()
        self.count = modules
        self.hidden = PairLinear(word_width, width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.output = nn.Linear(width, (2 * modules + 1) * modules, bias=False)
        nn.init.normal_(self.hidden.linear.weight, std=0.1)
        nn.init.zeros_(self.output.weight)

    def forward(self, words: Words, pairs: Tensor, draws: Tensor | None = None) -> Tensor:
        """Returns the [P, mixes, modules] gates of the pairs.

        `draws` holds indices into `pairs`. If it is given, BatchNorm counts each pair as often as it was drawn.
        """
        hidden = self.hidden(words, pairs)
        if draws is None:
            hidden = self.norm(hidden)
        else:
            places = torch.arange(len(draws), device=draws.device)
            last_places = draws.new_zeros(len(pairs)).scatter_reduce(0, draws, places, "amax")
            hidden = self.norm(hidden.index_select(0, draws)).index_select(0, last_places)
        return self.output(hidden.relu()).unflatten(1, (-1, self.count)).softmax(dim=2)


class TMN(Method):
    """TMN: scores an image with a modular network whose gates depend on the pair."""

    class Config(Method.Config):
        """The hyperparameters of TMN."""

        modules: PositiveInt = 24
        """The number of modules in each of the three layers."""
        module_width: PositiveInt = 16
        """The width of each module."""
        gate_width: PositiveInt = 64
        """The hidden width of the gate network."""
        negatives: PositiveInt = 600
        """The number of wrong pairs that are drawn for each training image.

        When a preset's epochs are scaled for a small dataset, it is limited to the number of other training pairs.
        """
        gate_lr: PositiveFloat = 1e-2
        """The learning rate of the gate network."""

    config: Config

    @classmethod
    def settings_for(cls, config: Config, sizes: Sizes) -> dict[str, Any]:
        return {"negatives": min(config.negatives, sizes.seen_pairs - 1)} if sizes.stretched else {}

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        count = config.modules
        width = config.module_width
        self.words = Words(task)
        self.gates = GateNetwork(self.words.width, config.gate_width, count)
        self.first = nn.Sequential(
            nn.Linear(task.feature_dim, count * width, bias=False), nn.BatchNorm1d(count * width), nn.ReLU()
        )
        self.second = Modules(count, width)
        self.third = Modules(count, width)
        self.output = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 1))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        candidates = torch.cat([batch.pair[:, None], other_pairs(batch, len(self.seen), self.config.negatives)], dim=1)
        pairs = self.seen
        draws = candidates.flatten()
        if on_host(draws):  # only the pairs that were drawn need gates
            distinct, draws = draws.unique(return_inverse=True)
            pairs = pairs[distinct]
        gates = self.gates(self.words, pairs, draws).split(self.config.modules, dim=1)
        scores = self.flow(self.embed_images(batch.x), *(part.index_select(0, draws) for part in gates))
        return {"ce": F.cross_entropy(scores, torch.zeros_like(batch.pair))}

    def flow(self, first: Tensor, to_second: Tensor, to_third: Tensor, to_output: Tensor) -> Tensor:
        """Returns [B, P] scores, from the first layer's outputs for B images and the gates of B * P combinations."""
        mixes = to_second.reshape(len(first), -1, self.config.modules) @ first
        second = self.second(mixes.view(-1, *first.shape[1:]))
        third = self.third(to_third @ second)
        return self.output((to_output @ third)[:, 0]).view(len(first), -1)

    def embed_images(self, x: Tensor) -> Tensor:
        return self.first(x).unflatten(1, (self.config.modules, -1))

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return self.gates(self.words, pairs)

    def score(self, images: Tensor, pairs: Tensor) -> Tensor:
        couples = COUPLES_AT_ONCE if images.is_cpu else COUPLES_AT_ONCE_ON_A_GPU
        blocks = images.split(max(couples // len(pairs), 1))
        gates = [part.repeat(len(blocks[0]), 1, 1) for part in pairs.split(self.config.modules, dim=1)]
        return torch.cat([self.flow(block, *(part[: len(block) * len(pairs)] for part in gates)) for block in blocks])

    def param_groups(self, lr: float) -> list[dict[str, Any]]:
        return lr_groups(self, lr, {self.gates: self.config.gate_lr})
