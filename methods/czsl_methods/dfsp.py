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
    """A transformer block with self-attention or cross-attention, followed by an MLP."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = FeedForward(width, dropout)
        self.attention = nn.MultiheadAttention(width, head_count(width), batch_first=True)

    def forward(self, states: Tensor, shared: Tensor | None = None) -> Tensor:
        """Applies self-attention to [B, L, width] states, or cross-attention to [N, width] `shared` tokens."""
        queries = memory = self.norm(states)
        # Treat all images as one sequence of queries, so that the keys and values are computed only once.
        if shared is not None:
            queries = queries.flatten(0, 1)[None]
            memory = shared[None]
        states = states + self.attention(queries, memory, memory, need_weights=False)[0].reshape(states.shape)
        return states + self.mlp(states)


class DFSP(CSP):
    """DFSP: fuses the image's tokens with prompt features that are decomposed by attribute and by object."""

    class Config(CSP.Config):
        """The hyperparameters of DFSP."""

        fusion_dropout: float = Field(0.3, ge=0, lt=1)
        """The dropout probability in the fusion layers."""
        fused_share: float = Field(0.2, gt=0, le=1)
        """The weight of the fused feature in each image and text feature.

        The plain feature has the remaining weight.
        """
        plain_weight: NonNegativeFloat = 0.1
        """The weight of the pair loss on the plain features, without fusion."""
        primitive_weight: NonNegativeFloat = 0.01
        """The weight of the attribute loss, and of the object loss."""
        heldout_names: bool = True
        """If true, evaluation averages over the prompts of the unseen pairs too, and not only over the seen ones."""

    dropped_score = -2.0
    config: Config
    averaged: Tensor  # the pairs whose prompts are averaged during evaluation

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(image_tower=True, text_tower=True, heldout=config.heldout_names, last_blocks=0)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        image = self.image_tower
        text = self.text_tower
        self.context = nn.Parameter(self.prefix.clone())
        averaged = task.seen if task.heldout is None else torch.cat([task.seen, task.heldout])
        self.register_buffer("averaged", averaged, persistent=False)
        self.name_count = len(task.attrs) + len(task.objs)
        tokens = image.embed(torch.zeros(1, *task.input_shapes["pixels"], dtype=torch.uint8)).shape[1]
        positions = len(self.prefix) + 2 + text.special_positions
        self.widen = nn.Linear(text.width, image.width)
        self.to_tokens = nn.Linear(positions * self.name_count, tokens)
        self.fusion_dropout = nn.Dropout(config.fusion_dropout)
        self.shared_norm = nn.LayerNorm(image.width)
        self.cross_block = Block(image.width, 0)
        self.image_block = Block(image.width, config.fusion_dropout)
        self.text_block = Block(text.width, config.fusion_dropout)

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.context, *super().prompt_parts()[1:]

    def text_states(self, pairs: Tensor) -> Tensor:
        """Returns the [P, L, width] states of the pairs' prompts after the text tower's last block."""
        prefix, names, lengths = self.prompt_parts()
        return self.text_tower.states(self.prompts(prefix, self.attrs_and_objs(names, lengths), pairs))

    def sums_by_name(self, pairs: Tensor, values: Tensor) -> Tensor:
        """Sums [P, ...] values over the pairs of each attribute and each object, in full precision.

        The result has the shape [attrs + objs, ...].
        """
        values = values.to(self.context.dtype)
        sums = values.new_zeros(self.name_count, *values.shape[1:]).index_add(0, pairs[:, 0], values)
        return sums.index_add(0, len(self.task.attrs) + pairs[:, 1], values)

    def pair_counts(self, pairs: Tensor) -> Tensor:
        """Returns the number of these pairs that have each attribute and each object."""
        return self.sums_by_name(pairs, torch.ones_like(pairs[:, 0]))

    def decomposed(self, sums: Tensor, counts: Tensor) -> Tensor:
        """Returns the [N, width] tokens that every image attends to, from the prompts' mean states for each name."""
        means = (sums / counts.clamp(min=1)[:, None, None]).flatten(0, 1)
        return self.shared_norm(self.fusion_dropout(self.to_tokens(self.widen(means).T).T))

    def image_features(self, pixels: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the images' plain features and their fused features."""
        tower = self.image_tower
        states = tower.frozen_states(pixels)
        return self.blended(tower.pool(states), tower.pool(self.image_block(self.cross_block(states, shared))))

    def text_features(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the prompts' plain features and their fused features."""
        return self.blended(self.text_tower.pool(states), self.text_tower.pool(self.text_block(states)))

    def blended(self, plain: Tensor, fused: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the plain feature, and its weighted mean with the fused one."""
        return plain, plain + self.config.fused_share * (fused - plain)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        states = self.text_states(self.seen)
        counts = self.pair_counts(self.seen)
        scale = self.text.logit_scale
        image, fused_image = self.image_features(batch.x, self.decomposed(self.sums_by_name(self.seen, states), counts))
        text, fused_text = self.text_features(states)
        plain = scale * cosines(image, text)
        mean_logits = self.sums_by_name(self.seen, plain.T).T / counts.clamp(min=1)
        by_name = mean_logits.masked_fill(counts == 0, -torch.inf)
        attr, obj = by_name.tensor_split([len(self.task.attrs)], dim=1)
        return {
            "fused": F.cross_entropy(scale * cosines(fused_image, fused_text), batch.pair),
            "plain": self.config.plain_weight * F.cross_entropy(plain, batch.pair),
            "attr": self.config.primitive_weight * F.cross_entropy(attr, batch.attr),
            "obj": self.config.primitive_weight * F.cross_entropy(obj, batch.obj),
        }

    def start_scoring(self) -> None:
        chunks = self.averaged.split(self.text_tower.tokens_at_once)
        sums = sum(self.sums_by_name(chunk, self.text_states(chunk)) for chunk in chunks)
        self.shared = self.decomposed(torch.as_tensor(sums), self.pair_counts(self.averaged))

    def embed_images(self, x: Tensor) -> Tensor:
        return F.normalize(self.image_features(x, self.shared)[1], dim=1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return F.normalize(self.text_features(self.text_states(pairs))[1], dim=1)
