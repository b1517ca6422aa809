"""DFSP: Lu, Liu, Guo and Guo, "Decomposed Soft Prompt Guided Fusion Enhancing for Compositional Zero-Shot Learning",
CVPR 2023, in its text-to-image variant.

The prompts' states are averaged by attribute and by object, and the image's tokens attend to the result.
"""

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Needs, Task
from czsl_bench.layers import FeedForward, cosines, head_count
from czsl_methods.csp import CSP


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), FeedForward(width, dropout)
        self.attention = nn.MultiheadAttention(width, head_count(width), batch_first=True)

    def forward(self, states: Tensor, shared: Tensor | None = None) -> Tensor:
        """Each row of `states` attends to itself or, if they are given, to the `shared` [N, width] tokens."""
        queries = memory = self.norm(states)
        if shared is not None:  # all images as one row of queries, so that keys and values are made once
            queries, memory = queries.flatten(0, 1)[None], shared[None]
        states = states + self.attention(queries, memory, memory, need_weights=False)[0].reshape(states.shape)
        return states + self.mlp(states)


class DFSP(CSP):
    class Config(CSP.Config):
        fusion_dropout: float = Field(0.3, ge=0, lt=1)
        fused_share: float = Field(0.2, gt=0, le=1)  # of each feature; the rest is the plain one
        plain_weight: NonNegativeFloat = 0.1
        primitive_weight: NonNegativeFloat = 0.01  # of the attribute's loss, and of the object's
        heldout_names: bool = True  # evaluation averages over the held-out pairs' prompts too

    dropped_score = -2.0
    config: Config
    averaged: Tensor  # the pairs whose prompts evaluation decomposes

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(image_tower=True, text_tower=True, heldout=config.heldout_names, last_blocks=0)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        image, text = self.image_tower, self.text_tower
        self.context = nn.Parameter(self.prefix.clone())
        averaged = task.seen if task.heldout is None else torch.cat([task.seen, task.heldout])
        self.register_buffer("averaged", averaged, persistent=False)
        self.name_count = len(task.attrs) + len(task.objs)
        tokens = image.embed(torch.zeros(1, *task.input_shapes["pixels"], dtype=torch.uint8)).shape[1]
        positions = len(self.prefix) + 2 + text.special_positions
        self.widen = nn.Linear(text.width, image.width)
        self.to_tokens = nn.Linear(positions * self.name_count, tokens)
        self.fusion_dropout, self.shared_norm = nn.Dropout(config.fusion_dropout), nn.LayerNorm(image.width)
        self.cross_block = Block(image.width, 0)
        self.image_block = Block(image.width, config.fusion_dropout)
        self.text_block = Block(text.width, config.fusion_dropout)

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.context, *super().prompt_parts()[1:]

    def text_states(self, pairs: Tensor) -> Tensor:
        prefix, names, lengths = self.prompt_parts()
        return self.text_tower.states(self.prompts(prefix, self.attrs_and_objs(names, lengths), pairs))

    def sums_by_name(self, pairs: Tensor, values: Tensor) -> Tensor:
        """[P, ...] to [attrs + objs, ...]: the sum over the pairs that hold each name, in full precision."""
        values = values.to(self.context.dtype)
        sums = values.new_zeros(self.name_count, *values.shape[1:]).index_add(0, pairs[:, 0], values)
        return sums.index_add(0, len(self.task.attrs) + pairs[:, 1], values)

    def pair_counts(self, pairs: Tensor) -> Tensor:
        return self.sums_by_name(pairs, torch.ones_like(pairs[:, 0]))

    def decomposed(self, sums: Tensor, counts: Tensor) -> Tensor:
        """The [N, width] tokens that every image attends to."""
        means = (sums / counts.clamp(min=1)[:, None, None]).flatten(0, 1)
        return self.shared_norm(self.fusion_dropout(self.to_tokens(self.widen(means).T).T))

    def image_features(self, pixels: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """The plain feature and the fused one."""
        tower = self.image_tower
        states = tower.frozen_states(pixels)
        return self.blended(tower.pool(states), tower.pool(self.image_block(self.cross_block(states, shared))))

    def text_features(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.blended(self.text_tower.pool(states), self.text_tower.pool(self.text_block(states)))

    def blended(self, plain: Tensor, fused: Tensor) -> tuple[Tensor, Tensor]:
        return plain, plain + self.config.fused_share * (fused - plain)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        states, counts, scale = self.text_states(self.seen), self.pair_counts(self.seen), self.text.logit_scale
        image, fused_image = self.image_features(batch.x, self.decomposed(self.sums_by_name(self.seen, states), counts))
        text, fused_text = self.text_features(states)
        plain = scale * cosines(image, text)
        by_name = (self.sums_by_name(self.seen, plain.T).T / counts.clamp(min=1)).masked_fill(counts == 0, -torch.inf)
        attr, obj = by_name.tensor_split([len(self.task.attrs)], dim=1)
        return {
            "fused": F.cross_entropy(scale * cosines(fused_image, fused_text), batch.pair),
            "plain": self.config.plain_weight * F.cross_entropy(plain, batch.pair),
            "attr": self.config.primitive_weight * F.cross_entropy(attr, batch.attr),
            "obj": self.config.primitive_weight * F.cross_entropy(obj, batch.obj),
        }

    def start_scoring(self) -> None:
        chunks = self.averaged.split(self.text_tower.tokens_at_once)
        sums = sum(self.sums_by_name(some, self.text_states(some)) for some in chunks)
        self.shared = self.decomposed(torch.as_tensor(sums), self.pair_counts(self.averaged))

    def embed_images(self, x: Tensor) -> Tensor:
        return F.normalize(self.image_features(x, self.shared)[1], dim=1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return F.normalize(self.text_features(self.text_states(pairs))[1], dim=1)
