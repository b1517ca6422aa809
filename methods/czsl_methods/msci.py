"""MSCI: Wang, Xu, Zhu and Li, "Addressing CLIP's Inherent Limitations for Compositional Zero-Shot Learning",
IJCAI 2025.

Troika, whose prompts attend first to the image's early blocks and then to its late ones.
"""

from typing import Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from czsl_bench.api import Task
from czsl_methods.troika import Troika


class MSCI(Troika):
    class Config(Troika.Config):
        blocks: PositiveInt = 4  # K, in each memory
        memory_dropout: float = Field(0.1, ge=0, lt=1)
        traction_layers: Literal[2] = 2  # one for each memory
        score_weights: tuple[PositiveFloat, float] = (1.0, 1.0)  # x, of the pair's logit; y, of each softmax

    config: Config

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        if (depth := self.image_tower.depth) < 2 * config.blocks:
            raise ValueError(f"The image tower has {depth} blocks. Set method.blocks to {depth // 2} or less.")
        del self.memory_norm
        width = task.feature_dim
        self.memories = nn.ModuleList(
            nn.Sequential(
                nn.Linear(config.blocks * width, width),
                nn.LayerNorm(width),
                nn.ReLU(),
                nn.Dropout(config.memory_dropout),
                nn.LayerNorm(width),
            )
            for _ in ("low", "high")
        )
        self.high_gate = nn.Parameter(self.gate.detach().clone())
        self.dropped_score = -config.score_weights[0] * self.text.logit_scale - 1

    def image_tokens(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The image's feature [B, d], and its low and high memories [B, 2, N, d]."""
        tower, count = self.image_tower, self.config.blocks
        states, projected = tower.embed(pixels), []
        for block in range(tower.depth):
            states = tower.run(states, [block], self.adapt)
            if block < count or block >= tower.depth - count:
                projected.append(tower.project(states))
        low, high = (torch.cat(some, dim=2) for some in (projected[:count], projected[count:]))
        return tower.pool(states), torch.stack([self.memories[0](low), self.memories[1](high)], dim=1)

    def moved(self, prompts: Tensor, queries: Tensor, memory: Tensor) -> Tensor:
        first, second = self.traction
        low = first(prompts[None], queries[None], memory[:, 0])
        high = second(low, second.get_submodule("query")(low), memory[:, 1])
        return prompts + self.gate * low + self.high_gate * high

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        (image, memory, p_attr, p_obj), (prompts, attr, obj), (x, y) = images, pairs, self.config.score_weights
        (logits,) = self.logits([image], memory, prompts, [len(prompts)])
        return x * logits + y**2 * p_attr[:, attr] * p_obj[:, obj]
