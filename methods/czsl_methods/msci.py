"""MSCI: Wang, Xu, Zhu and Li, "Addressing CLIP's Inherent Limitations for Compositional Zero-Shot Learning", IJCAI
2025.

MSCI extends Troika. Its prompts attend first to the image tower's early blocks and then to its late blocks.
"""

from typing import Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from czsl_bench.api import Task
from czsl_methods.troika import Troika


class MSCI(Troika):
    """MSCI: Troika with two memories, one from the early and one from the late blocks of the image tower."""

    class Config(Troika.Config):
        """The hyperparameters of MSCI."""

        blocks: PositiveInt = 4
        """The number of image blocks in each of the two memories (K). It can be at most half of the tower's depth."""
        memory_dropout: float = Field(0.1, ge=0, lt=1)
        """The dropout probability in the layers that make the memories."""
        traction_layers: Literal[2] = 2
        """The number of traction layers. It is fixed at 2, one for each memory."""
        score_weights: tuple[PositiveFloat, float] = (1.0, 1.0)
        """The weights (x, y) in the score `x * pair logit + y^2 * P(attribute) * P(object)`."""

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
        """Returns the images' [B, d] features, and their low and high memories as one [B, 2, N, d] tensor."""
        tower = self.image_tower
        count = self.config.blocks
        states = tower.embed(pixels)
        projected = []
        for block in range(tower.depth):
            states = tower.run(states, [block], self.adapt)
            if block < count or block >= tower.depth - count:
                projected.append(tower.project(states))
        low = torch.cat(projected[:count], dim=2)
        high = torch.cat(projected[count:], dim=2)
        return tower.pool(states), torch.stack([self.memories[0](low), self.memories[1](high)], dim=1)

    def moved(self, prompts: Tensor, queries: Tensor, memory: Tensor) -> Tensor:
        first, second = self.traction
        low = first(prompts[None], queries[None], memory[:, 0])
        high = second(low, second.get_submodule("query")(low), memory[:, 1])
        return prompts + self.gate * low + self.high_gate * high

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        image, memory, p_attr, p_obj = images
        prompts, attr, obj = pairs
        x, y = self.config.score_weights
        (logits,) = self.logits([image], memory, prompts, [len(prompts)])
        return x * logits + y**2 * p_attr[:, attr] * p_obj[:, obj]
