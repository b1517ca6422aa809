"""CAMS: Yang et al., "Compositional Zero-Shot Learning via Gated Cross-Attention and Multi-Space Disentanglement",
arXiv 2511.16378.

Latent units read the image tower's last blocks through gated attention. Three transformer blocks then extract an
attribute, an object and a pair feature from the units, and each feature is matched with its own prompts.
"""

import math

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Needs, Task
from czsl_bench.layers import FeedForward, cosines, head_count
from czsl_methods.csp import CSP
from czsl_methods.troika import Adapter

_AUTHORS_DEPTH = 24
_SELF_HEADS = 8


class GatedAttention(nn.Module):
    """Updates the latent units by gated cross-attention over the states of an image block, followed by an MLP."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = FeedForward(width, dropout)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.query_gate, self.read_gate, self.out = (nn.Linear(width, width) for _ in range(3))
        self.heads = head_count(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, units: Tensor, states: Tensor) -> Tensor:
        queries = self.query(self.norm(units))
        states = self.norm(states)
        query, key, value = (
            x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (queries, self.key(states), self.value(states))
        )
        weights = self.dropout((query @ key.mT / math.sqrt(query.shape[3])).softmax(3))
        read = (weights @ value).transpose(1, 2).flatten(2)
        units = units + self.out(read * (self.query_gate(queries) * self.read_gate(read)).sigmoid())
        return units + self.mlp(units)


class SelfBlock(nn.Module):
    """A transformer block with self-attention over the latent units."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = FeedForward(width, dropout)
        self.attention = nn.MultiheadAttention(width, math.gcd(width, _SELF_HEADS), dropout, batch_first=True)

    def forward(self, units: Tensor) -> Tensor:
        normed = self.norm(units)
        units = units + self.attention(normed, normed, normed, need_weights=False)[0]
        return units + self.mlp(units)


class CAMS(CSP):
    """CAMS: extracts attribute, object and pair features from the image tower with gated cross-attention."""

    class Config(CSP.Config):
        """The hyperparameters of CAMS."""

        blocks: int = Field(8, ge=1, le=_AUTHORS_DEPTH)
        """How many of the image tower's last blocks are adapted and read, out of 24 (M).

        A tower of another depth uses the same fraction of its blocks, rounded up.
        """
        adapter_width: PositiveInt = 128
        """The hidden width of the adapters in the image tower."""
        units: PositiveInt = 32
        """The number of latent units."""
        layer_dropout: float = Field(0.1, ge=0, lt=1)
        """The dropout probability in the adapters, the attention layers and the MLPs."""
        unit_dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability on the latent units, and on the pair, attribute and object features."""
        primitive_weight: NonNegativeFloat = 0.5
        """The weight of the attribute loss, and of the object loss."""
        global_share: float = Field(0.85, ge=0, le=1)
        """The weight of the tower's own feature in the score (b). The pair feature has the weight 1 - b."""
        constant_attribute_prompt: bool = False
        """If true, every attribute's prompt ends in "x" and not in its name, as by accident in the released code.
        """
        exact_gelu: bool = False
        """If true, the text tower uses the exact GELU in place of its own activation, as by accident in the released
        code.
        """

    config: Config
    placeholder: Tensor

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(image_tower=True, text_tower=True, last_blocks=config.blocks / _AUTHORS_DEPTH)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        tower = self.image_tower
        dropout = config.layer_dropout
        self.dropped_score = -10 * self.text.logit_scale  # far below any score that the trained scale can give
        self.prefixes = nn.Parameter(self.prefix.repeat(3, 1, 1))  # for pairs, attributes and objects, in this order
        self.scale = nn.Parameter(torch.tensor(self.text.logit_scale))
        self.adapters = nn.ModuleList(
            Adapter(tower.width, config.adapter_width, dropout) for _ in range(2 * (tower.depth - tower.first_block))
        )
        self.units = nn.Parameter(torch.randn(config.units, tower.width))
        self.unit_dropout = nn.Dropout(config.unit_dropout)
        self.reader = GatedAttention(tower.width, dropout)
        self.norm = nn.LayerNorm(tower.width)
        self.spaces = nn.ModuleList(SelfBlock(tower.width, dropout) for _ in range(3))
        self.projections = nn.Parameter(torch.randn(3, tower.width, task.feature_dim) / math.sqrt(tower.width))
        self.register_buffer("placeholder", self.text.token_vectors("x").mean(0), persistent=False)
        if config.exact_gelu:
            for block in self.text_tower.network.encoder.layers:
                block.mlp.activation_fn = nn.GELU()

    def adapt(self, block: int, sublayer: int, stream: Tensor, _: Tensor) -> Tensor:
        """The image tower's adapter, which reads the residual stream."""
        return self.adapters[2 * (block - self.image_tower.first_block) + sublayer](stream)

    def image_features(self, x: Tensor) -> list[Tensor]:
        """Returns four features: the tower's own, the pair's, the attribute's and the object's."""
        tower = self.image_tower
        states = tower.frozen_states(x)
        units = self.unit_dropout(self.units).expand(len(x), -1, -1)
        for block in range(tower.first_block, tower.depth):
            states = tower.run(states, [block], self.adapt)
            units = self.reader(units, states)
        own = [self.norm(space(units).mean(1)) @ self.projections[kind] for kind, space in enumerate(self.spaces)]
        return [tower.pool(states), *map(self.unit_dropout, own)]

    def name_parts(self) -> list[tuple[Tensor, Tensor]]:
        """Returns the token vectors and the lengths of the attributes and of the objects."""
        return self.attrs_and_objs(*self.prompt_parts()[1:])

    def primitive_prompts(self, parts: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """Returns the text features of all attributes and of all objects."""
        (attrs, lengths), objs = parts
        if self.config.constant_attribute_prompt:
            attrs = self.placeholder.expand_as(attrs)
        attr_prompts = self.text_tower(self.prompts(self.prefixes[1], [(attrs, lengths)]))
        obj_prompts = self.text_tower(self.prompts(self.prefixes[2], [objs]))
        return [attr_prompts, obj_prompts]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        parts = self.name_parts()  # called once, so that all three branches get the same dropout mask
        weight = self.config.primitive_weight
        pairs = self.text_tower(self.prompts(self.prefixes[0], parts, self.seen))
        prompts = [pairs, pairs, *self.primitive_prompts(parts)]
        whole, pair, attr, obj = (
            self.scale * cosines(*both) for both in zip(self.image_features(batch.x), prompts, strict=True)
        )
        return {
            "global": F.cross_entropy(whole, batch.pair),
            "pair": F.cross_entropy(pair, batch.pair),
            "attr": weight * F.cross_entropy(attr, batch.attr),
            "obj": weight * F.cross_entropy(obj, batch.obj),
        }

    def start_scoring(self) -> None:
        self.primitives = self.primitive_prompts(self.name_parts())

    def embed_images(self, x: Tensor) -> tuple[Tensor, ...]:
        whole, pair, *own = self.image_features(x)
        share = self.config.global_share
        attr, obj = ((self.scale * cosines(*both)).softmax(1) for both in zip(own, self.primitives, strict=True))
        return self.scale * (share * F.normalize(whole, dim=1) + (1 - share) * F.normalize(pair, dim=1)), attr, obj

    def embed_pairs(self, pairs: Tensor) -> tuple[Tensor, ...]:
        prompts = self.text_tower(self.prompts(self.prefixes[0], self.name_parts(), pairs))
        return F.normalize(prompts, dim=1), *pairs.unbind(1)

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        image, p_attr, p_obj = images
        prompts, attr, obj = pairs
        return image @ prompts.T + p_attr[:, attr] * p_obj[:, obj]
