"""RAPR: Jing, Li, Chen and Shen, "Retrieval-Augmented Primitive Representations for Compositional Zero-Shot
Learning", AAAI 2024.

An image's attribute and object features are each blended with their nearest neighbours among stored training images.
"""

import math
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Needs, Task, TrainingSet
from czsl_bench.layers import FeedForward, cosines, masked_mean
from czsl_methods.csp import CSP
from czsl_methods.dfsp import Block

_SHARPNESS = 10  # of the neighbours' softmax


class LowRank(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(frozen.in_features, rank, False), nn.Linear(rank, frozen.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


class Residual(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def quotas(task: Task, side: int, budget: int) -> Tensor:
    """[S]: each training pair's images in a database, which shares `budget` among the pairs of each name of `side`."""
    counts, names = task.seen_counts.tolist(), task.seen[:, side].tolist()
    drawn, pairs_of = [0] * len(counts), dict[int, list[int]]()
    for pair in sorted(filter(counts.__getitem__, range(len(counts))), key=counts.__getitem__):
        pairs_of.setdefault(names[pair], []).append(pair)
    for pairs in pairs_of.values():
        left, most = budget, budget
        for place, pair in enumerate(pairs):
            drawn[pair] = min(counts[pair], math.ceil(left / (len(pairs) - place)), most)
            left, most = left - drawn[pair], math.ceil(1.5 * drawn[pair])
    return torch.tensor(drawn)


class Database(nn.Module):
    features: Tensor
    labels: Tensor

    def __init__(self, task: Task, side: int, quota: Tensor) -> None:
        super().__init__()
        self.quota = quota.tolist()
        self.register_buffer("features", torch.zeros(sum(self.quota), task.feature_dim))
        self.register_buffer("labels", task.seen[:, side].repeat_interleave(quota), persistent=False)

    def rows(self, training: TrainingSet, seed: int) -> Tensor:
        """The same in every epoch, pair by pair."""
        shuffled = torch.randperm(len(training.pair), generator=torch.Generator().manual_seed(seed))
        by_pair = shuffled[training.pair[shuffled].argsort(stable=True)]
        groups = by_pair.split(training.pair.bincount(minlength=len(self.quota)).tolist())
        return torch.cat([group[:count] for group, count in zip(groups, self.quota, strict=True)])

    def nearest(self, features: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return cosines(features.detach(), self.features).topk(min(count, len(self.features)), dim=1)


class RAPR(CSP):
    class Config(CSP.Config):
        blocks: PositiveInt = 1  # J, the last ones, which get LoRA
        rank: PositiveInt = 4
        head: Literal["mlp", "self"] = "mlp"
        head_dropout: float = Field(0.3, ge=0, lt=1)
        pair_plain_share: float = Field(0.9, ge=0, lt=1)  # r_pair
        primitive_plain_share: float = Field(0.2, ge=0, lt=1)  # r_prim
        budget: PositiveInt = 128  # b, of stored images for each attribute
        neighbours: PositiveInt = 16  # n
        retrieved_share: float = Field(0.5, ge=0, lt=1)  # gamma
        judged_neighbours: PositiveInt = 128  # L
        primitive_share: float = Field(0.2, ge=0, le=1)  # w
        debias_weight: NonNegativeFloat = 1  # delta
        retrieval_weight: NonNegativeFloat = 0.1
        # Repairs of the released code, which stores one list of images for both, and counts one debias term twice.
        own_object_list: bool = False
        mirrored_debias: bool = False

    version = 3
    config: Config
    placeholder: Tensor

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(image_tower=True, text=True, last_blocks=config.blocks)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        tower, self.dropped_score = self.image_tower, -(1 + config.primitive_share) * self.text.logit_scale - 1
        self.prefixes = nn.Parameter(self.prefix.repeat(2, 1, 1))  # for pairs, and for attributes and objects
        self.primitive_tokens = nn.Parameter(self.name_means())
        self.object_token = nn.Parameter(self.text.token_vectors("object").mean(0))
        self.register_buffer("placeholder", self.text.token_vectors("x").mean(0, keepdim=True), persistent=False)
        for block in tower.network.encoder.layers[tower.first_block :]:
            attention = block.self_attn
            attention.q_proj, attention.v_proj = (LowRank(x, config.rank) for x in (attention.q_proj, attention.v_proj))
        head = Residual if config.head == "mlp" else Block
        self.heads = nn.ModuleList(head(tower.width, config.head_dropout) for _ in ("pair", "attr", "obj"))
        self.attr_base = Database(task, 0, quotas(task, 0, config.budget))
        self.obj_base = Database(task, 1, quotas(task, int(config.own_object_list), config.budget))

    def image_features(self, x: Tensor) -> list[Tensor]:
        """The pair's, the attribute's and the object's, before retrieval."""
        tower, config = self.image_tower, self.config
        states = tower.run(tower.frozen_states(x), range(tower.first_block, tower.depth))
        plain = tower.pool(states)
        if config.head == "mlp" and tower.class_tokens:
            states = states[:, :1]
        shares = config.pair_plain_share, config.primitive_plain_share, config.primitive_plain_share
        return [
            share * plain + (1 - share) * tower.pool(head(states))
            for head, share in zip(self.heads, shares, strict=True)
        ]

    def study(self, training: TrainingSet, epoch: int) -> None:
        lists = [base.rows(training, self.task.seed) for base in (self.attr_base, self.obj_base)]
        rows, places = torch.cat(lists).unique(return_inverse=True)
        # With the epoch's own views, an image would retrieve an exact copy of itself.
        batches = training.batches(rows, own_views=True)
        features = torch.cat([torch.stack(self.image_features(batch.x)[1:], dim=1) for batch in batches])
        self.attr_base.features.copy_(features[places[: len(lists[0])], 0])
        self.obj_base.features.copy_(features[places[len(lists[0]) :], 1])

    def retrieved(self, features: Tensor, base: Database) -> Tensor:
        likeness, rows = base.nearest(features, self.config.neighbours)
        found = ((_SHARPNESS * likeness).softmax(1)[..., None] * base.features[rows]).sum(1)
        return self.config.retrieved_share * found + (1 - self.config.retrieved_share) * features

    def retrieval_loss(self, before: Tensor, after: Tensor, base: Database, labels: Tensor) -> Tensor:
        rows = base.nearest(before, self.config.judged_neighbours)[1]
        likeness = cosines(after, base.features).gather(1, rows).flatten()
        same = (base.labels[rows] == labels[:, None]).flatten()
        return masked_mean(F.softplus(-likeness), same) + masked_mean(F.softplus(likeness), ~same)

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.prefixes[0], *super().prompt_parts()[1:]

    def primitive_prompts(self) -> tuple[Tensor, Tensor]:
        ones, prefix = torch.ones_like(self.name_lengths), self.prefixes[1]
        attrs, objs = self.attrs_and_objs(self.dropout(self.primitive_tokens)[:, None], ones)
        return (
            self.text.encode_prompts(self.prompts(prefix, [attrs, (self.object_token[None, None], ones[:1])])),
            self.text.encode_prompts(self.prompts(torch.cat([prefix, self.placeholder]), [objs])),
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        config, scale, share = self.config, self.text.logit_scale, self.config.primitive_share
        pair, plain_attr, plain_obj = self.image_features(batch.x)
        attr, obj = self.retrieved(plain_attr, self.attr_base), self.retrieved(plain_obj, self.obj_base)
        attrs, objs = self.primitive_prompts()

        def chance_of(labels: Tensor, features: Tensor, prompts: Tensor) -> Tensor:
            return (scale * cosines(features, prompts)).softmax(1).gather(1, labels[:, None]).mean()

        leak = chance_of(batch.attr, obj, attrs)
        mirror = chance_of(batch.obj, attr, objs) if config.mirrored_debias else leak
        return {
            "pair": (1 - share) * F.cross_entropy(scale * cosines(pair, self.embed_pairs(self.seen)[0]), batch.pair),
            "attr": share * F.cross_entropy(scale * cosines(attr, attrs), batch.attr),
            "obj": share * F.cross_entropy(scale * cosines(obj, objs), batch.obj),
            "debias": config.debias_weight * (leak + mirror),
            "attr_retrieval": config.retrieval_weight
            * self.retrieval_loss(plain_attr, attr, self.attr_base, batch.attr),
            "obj_retrieval": config.retrieval_weight * self.retrieval_loss(plain_obj, obj, self.obj_base, batch.obj),
        }

    def start_scoring(self) -> None:
        self.primitives = self.primitive_prompts()

    def embed_images(self, x: Tensor) -> tuple[Tensor, ...]:
        (pair, attr, obj), (attrs, objs) = self.image_features(x), self.primitives
        attr, obj = self.retrieved(attr, self.attr_base), self.retrieved(obj, self.obj_base)
        return F.normalize(pair, dim=1), cosines(attr, attrs), cosines(obj, objs)

    def embed_pairs(self, pairs: Tensor) -> tuple[Tensor, ...]:
        return super().embed_pairs(pairs), *pairs.unbind(1)

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        (image, by_attr, by_obj), (prompts, attr, obj), share = images, pairs, self.config.primitive_share
        return self.text.logit_scale * ((1 - share) * image @ prompts.T + share * (by_attr[:, attr] + by_obj[:, obj]))
