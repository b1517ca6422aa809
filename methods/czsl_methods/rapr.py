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

_SHARPNESS = 10  # the inverse temperature of the softmax over the neighbours


class LowRank(nn.Module):
    """A frozen linear layer with a trainable low-rank update (LoRA), which starts at zero."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


class Residual(FeedForward):
    """A FeedForward layer with a residual connection."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def quotas(task: Task, side: int, budget: int) -> Tensor:
    """Returns the [S] numbers of images that a database stores of each training pair.

    Each attribute (`side` 0) or object (`side` 1) divides `budget` images among its pairs, from the rarest pair up.
    """
    counts = task.seen_counts.tolist()
    names = task.seen[:, side].tolist()
    drawn = [0] * len(counts)
    pairs_of: dict[int, list[int]] = {}
    pairs_with_images = [pair for pair, count in enumerate(counts) if count]
    for pair in sorted(pairs_with_images, key=lambda pair: counts[pair]):
        pairs_of.setdefault(names[pair], []).append(pair)
    for pairs in pairs_of.values():
        left = budget
        most = budget
        for place, pair in enumerate(pairs):
            drawn[pair] = min(counts[pair], math.ceil(left / (len(pairs) - place)), most)
            left = left - drawn[pair]
            most = math.ceil(1.5 * drawn[pair])
    return torch.tensor(drawn)


class Database(nn.Module):
    """The stored features of some training images, with their attribute labels or their object labels."""

    features: Tensor
    labels: Tensor

    def __init__(self, task: Task, side: int, quota: Tensor) -> None:
        super().__init__()
        self.quota = quota.tolist()
        self.register_buffer("features", torch.zeros(sum(self.quota), task.feature_dim))
        self.register_buffer("labels", task.seen[:, side].repeat_interleave(quota), persistent=False)

    def rows(self, training: TrainingSet, seed: int) -> Tensor:
        """Returns the indices of the stored training images, grouped by pair. They are the same in every epoch."""
        shuffled = torch.randperm(len(training.pair), generator=torch.Generator().manual_seed(seed))
        by_pair = shuffled[training.pair[shuffled].argsort(stable=True)]
        groups = by_pair.split(training.pair.bincount(minlength=len(self.quota)).tolist())
        return torch.cat([group[:count] for group, count in zip(groups, self.quota, strict=True)])

    def nearest(self, features: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns the cosine similarities and the indices of each feature's nearest stored neighbours."""
        return cosines(features.detach(), self.features).topk(min(count, len(self.features)), dim=1)


class RAPR(CSP):
    """RAPR: blends an image's attribute and object features with those of similar training images."""

    class Config(CSP.Config):
        """The hyperparameters of RAPR."""

        blocks: PositiveInt = 1
        """The number of the image tower's last blocks that get LoRA (J)."""
        rank: PositiveInt = 4
        """The rank of the LoRA updates."""
        head: Literal["mlp", "self"] = "mlp"
        """The type of the three heads: `"mlp"` is a residual MLP, and `"self"` is a self-attention block."""
        head_dropout: float = Field(0.3, ge=0, lt=1)
        """The dropout probability in the heads."""
        pair_plain_share: float = Field(0.9, ge=0, lt=1)
        """The weight of the tower's own feature in the pair feature (r_pair). The head has the remaining weight."""
        primitive_plain_share: float = Field(0.2, ge=0, lt=1)
        """The weight of the tower's own feature in the attribute and object features (r_prim)."""
        budget: PositiveInt = 128
        """The largest number of training images that the database stores for each attribute (b)."""
        neighbours: PositiveInt = 16
        """The number of nearest neighbours that are retrieved for an image (n)."""
        retrieved_share: float = Field(0.5, ge=0, lt=1)
        """The weight of the retrieved features in the blend with the image's own feature (gamma)."""
        judged_neighbours: PositiveInt = 128
        """The number of nearest neighbours in the retrieval loss (L)."""
        primitive_share: float = Field(0.2, ge=0, le=1)
        """The weight of the attribute and the object in the loss and the score (w). The pair has the weight 1 - w."""
        debias_weight: NonNegativeFloat = 1
        """The weight of the loss that keeps the attribute out of the object feature (delta)."""
        retrieval_weight: NonNegativeFloat = 0.1
        """The weight of each of the two retrieval losses."""
        own_object_list: bool = False
        """If true, the object database has its own images. The released code uses those of the attribute database."""
        mirrored_debias: bool = False
        """If true, the debias loss also keeps the object out of the attribute feature.

        The released code counts the other debias term twice in its place.
        """

    version = 3
    config: Config
    placeholder: Tensor

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(image_tower=True, text=True, last_blocks=config.blocks)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        tower = self.image_tower
        self.dropped_score = -(1 + config.primitive_share) * self.text.logit_scale - 1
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
        """Returns the pair, attribute and object features of the images, before retrieval."""
        tower = self.image_tower
        config = self.config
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
        """Returns the features blended with a weighted mean of their nearest neighbours."""
        similarity, rows = base.nearest(features, self.config.neighbours)
        found = ((_SHARPNESS * similarity).softmax(1)[..., None] * base.features[rows]).sum(1)
        return self.config.retrieved_share * found + (1 - self.config.retrieved_share) * features

    def retrieval_loss(self, before: Tensor, after: Tensor, base: Database, labels: Tensor) -> Tensor:
        """Pulls the features `after` retrieval towards neighbours with the same label, and away from the others."""
        rows = base.nearest(before, self.config.judged_neighbours)[1]
        similarity = cosines(after, base.features).gather(1, rows).flatten()
        same = (base.labels[rows] == labels[:, None]).flatten()
        return masked_mean(F.softplus(-similarity), same) + masked_mean(F.softplus(similarity), ~same)

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.prefixes[0], *super().prompt_parts()[1:]

    def primitive_prompts(self) -> tuple[Tensor, Tensor]:
        """Returns the text features of all attributes and of all objects."""
        ones = torch.ones_like(self.name_lengths)
        prefix = self.prefixes[1]
        attrs, objs = self.attrs_and_objs(self.dropout(self.primitive_tokens)[:, None], ones)
        return (
            self.text.encode_prompts(self.prompts(prefix, [attrs, (self.object_token[None, None], ones[:1])])),
            self.text.encode_prompts(self.prompts(torch.cat([prefix, self.placeholder]), [objs])),
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        scale = self.text.logit_scale
        share = self.config.primitive_share
        pair, plain_attr, plain_obj = self.image_features(batch.x)
        attr = self.retrieved(plain_attr, self.attr_base)
        obj = self.retrieved(plain_obj, self.obj_base)
        attrs, objs = self.primitive_prompts()

        def mean_probability(labels: Tensor, features: Tensor, prompts: Tensor) -> Tensor:
            return (scale * cosines(features, prompts)).softmax(1).gather(1, labels[:, None]).mean()

        leak = mean_probability(batch.attr, obj, attrs)
        mirror = mean_probability(batch.obj, attr, objs) if config.mirrored_debias else leak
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
        pair, attr, obj = self.image_features(x)
        attrs, objs = self.primitives
        attr = self.retrieved(attr, self.attr_base)
        obj = self.retrieved(obj, self.obj_base)
        return F.normalize(pair, dim=1), cosines(attr, attrs), cosines(obj, objs)

    def embed_pairs(self, pairs: Tensor) -> tuple[Tensor, ...]:
        return super().embed_pairs(pairs), *pairs.unbind(1)

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        image, by_attr, by_obj = images
        prompts, attr, obj = pairs
        share = self.config.primitive_share
        return self.text.logit_scale * ((1 - share) * image @ prompts.T + share * (by_attr[:, attr] + by_obj[:, obj]))
