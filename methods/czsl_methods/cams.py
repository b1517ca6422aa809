"""CAMS: Yang et al., "Compositional Zero-Shot Learning via Gated Cross-Attention and Multi-Space Disentanglement",
arXiv 2511.16378.

Latent units read the image tower's last blocks through gated attention. Three blocks then take from them an attribute,
an object and a pair, each matched with prompts of its own.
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
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), FeedForward(width, dropout)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.query_gate, self.read_gate, self.out = (nn.Linear(width, width) for _ in range(3))
        self.heads, self.dropout = head_count(width), nn.Dropout(dropout)

    def forward(self, units: Tensor, states: Tensor) -> Tensor:
        queries, states = self.query(self.norm(units)), self.norm(states)
        query, key, value = (
            x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (queries, self.key(states), self.value(states))
        )
        weights = self.dropout((query @ key.mT / math.sqrt(query.shape[3])).softmax(3))
        read = (weights @ value).transpose(1, 2).flatten(2)
        units = units + self.out(read * (self.query_gate(queries) * self.read_gate(read)).sigmoid())
        return units + self.mlp(units)


class SelfBlock(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(width), FeedForward(width, dropout)
        self.attention = nn.MultiheadAttention(width, math.gcd(width, _SELF_HEADS), dropout, batch_first=True)

    def forward(self, units: Tensor) -> Tensor:
        normed = self.norm(units)
        units = units + self.attention(normed, normed, normed, need_weights=False)[0]
        return units + self.mlp(units)


class CAMS(CSP):
    class Config(CSP.Config):
        blocks: int = Field(8, ge=1, le=_AUTHORS_DEPTH)  # M, of 24; another tower takes the same share, rounded up
        adapter_width: PositiveInt = 128
        units: PositiveInt = 32
        layer_dropout: float = Field(0.1, ge=0, lt=1)  # in the adapters, the attention and the MLPs
        unit_dropout: float = Field(0.5, ge=0, lt=1)  # on the units, and on the three features
        primitive_weight: NonNegativeFloat = 0.5
        global_share: float = Field(0.85, ge=0, le=1)  # b
        # Two accidents of the released code: every attribute's prompt ends in "x", and the text tower has exact GELUs.
        constant_attribute_prompt: bool = False
        exact_gelu: bool = False

    config: Config
    placeholder: Tensor

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(image_tower=True, text_tower=True, last_blocks=config.blocks / _AUTHORS_DEPTH)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        tower, dropout = self.image_tower, config.layer_dropout
        self.dropped_score = -10 * self.text.logit_scale  # far beyond where the trained scale can go
        self.prefixes = nn.Parameter(self.prefix.repeat(3, 1, 1))  # for pairs, attributes and objects, as below
        self.scale = nn.Parameter(torch.tensor(self.text.logit_scale))
        self.adapters = nn.ModuleList(
            Adapter(tower.width, config.adapter_width, dropout) for _ in range(2 * (tower.depth - tower.first_block))
        )
        self.units, self.unit_dropout = (
            nn.Parameter(torch.randn(config.units, tower.width)),
            nn.Dropout(config.unit_dropout),
        )
        self.reader, self.norm = GatedAttention(tower.width, dropout), nn.LayerNorm(tower.width)
        self.spaces = nn.ModuleList(SelfBlock(tower.width, dropout) for _ in range(3))
        self.projections = nn.Parameter(torch.randn(3, tower.width, task.feature_dim) / math.sqrt(tower.width))
        self.register_buffer("placeholder", self.text.token_vectors("x").mean(0), persistent=False)
        if config.exact_gelu:
            for block in self.text_tower.network.encoder.layers:
                block.mlp.activation_fn = nn.GELU()

    def adapt(self, block: int, sublayer: int, stream: Tensor, _: Tensor) -> Tensor:
        return self.adapters[2 * (block - self.image_tower.first_block) + sublayer](stream)

    def image_features(self, x: Tensor) -> list[Tensor]:
        """The tower's own, then the pair's, the attribute's and the object's."""
        tower = self.image_tower
        states, units = tower.frozen_states(x), self.unit_dropout(self.units).expand(len(x), -1, -1)
        for block in range(tower.first_block, tower.depth):
            states = tower.run(states, [block], self.adapt)
            units = self.reader(units, states)
        own = [self.norm(space(units).mean(1)) @ self.projections[kind] for kind, space in enumerate(self.spaces)]
        return [tower.pool(states), *map(self.unit_dropout, own)]

    def name_parts(self) -> list[tuple[Tensor, Tensor]]:
        return self.attrs_and_objs(*self.prompt_parts()[1:])

    def primitive_prompts(self, parts: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        (attrs, lengths), objs = parts
        if self.config.constant_attribute_prompt:
            attrs = self.placeholder.expand_as(attrs)
        return [
            self.text_tower(self.prompts(self.prefixes[kind], [part]))
            for kind, part in ((1, (attrs, lengths)), (2, objs))
        ]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        parts, weight = self.name_parts(), self.config.primitive_weight  # one dropout mask for all three branches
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
        (whole, pair, *own), share = self.image_features(x), self.config.global_share
        attr, obj = ((self.scale * cosines(*both)).softmax(1) for both in zip(own, self.primitives, strict=True))
        return self.scale * (share * F.normalize(whole, dim=1) + (1 - share) * F.normalize(pair, dim=1)), attr, obj

    def embed_pairs(self, pairs: Tensor) -> tuple[Tensor, ...]:
        prompts = self.text_tower(self.prompts(self.prefixes[0], self.name_parts(), pairs))
        return F.normalize(prompts, dim=1), *pairs.unbind(1)

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        (image, p_attr, p_obj), (prompts, attr, obj) = images, pairs
        return image @ prompts.T + p_attr[:, attr] * p_obj[:, obj]
