"""ADE: Hao, Han and Wong, "Learning Attention as Disentangler for Compositional Zero-shot Learning", CVPR 2023.

One block of cross-attention finds what an image shares with a partner of the same attribute, and another what it
shares with one of the same object. An earth mover's distance between attention maps keeps each to its own concept.
"""

import math
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Needs, Task
from czsl_bench.layers import PairLinear, Words, cosines, mlp, pair_table

MOST_TOKENS_TRANSPORTED = 100


class Tokens(NamedTuple):
    """The tokens of a batch of images: a global token, followed by the patches."""

    first: Tensor  # [B, C], the global token as the backbone gave it
    standardized: Tensor  # [B, N, C], after a LayerNorm without gain and shift, which all blocks can share


class Block(nn.Module):
    """A transformer block, with queries from one image and keys and values from another.

    The LayerNorm's gain and shift are applied to the other factor of each product, and not to the tokens. The result is
    the same, and the tokens of a frozen backbone then need no gradient.
    """

    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.heads = width // head_width
        self.scale = head_width**-0.5
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.output = nn.Linear(width, width)
        self.branch = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.last_norm = nn.LayerNorm(width)

    def forward(self, image: Tokens, other: Tokens) -> Tensor:
        """Returns the block's [B, C] output for token 0. With one query, the keys and values need not be computed."""
        query = self.scale * self.query(self.norm(image.first)).unflatten(1, (self.heads, -1))
        key, value = (layer.weight.unflatten(0, (self.heads, -1)) for layer in (self.key, self.value))
        probes = torch.einsum("bhd,hdc->bhc", query, key) * self.norm.weight
        attention = (probes @ other.standardized.mT).softmax(2)
        attended = attention @ other.standardized * self.norm.weight + self.norm.bias
        y = image.first + self.output(torch.einsum("bhc,hdc->bhd", attended, value).flatten(1))
        return self.last_norm(y + self.branch(y))

    def attentions(self, image: Tokens, *partners: Tokens) -> list[tuple[Tensor, Tensor]]:
        """Returns two [B, N, N] attention maps for each partner, summed over the heads.

        The first (P) is from the image to the partner, and the second (Q) is from the partner to the image.
        """
        query = self.scale * self.query.weight

        def project(weight: Tensor, shift: Tensor | None) -> list[tuple[Tensor, ...]]:
            weight = weight * self.norm.weight
            return [F.linear(each.standardized, weight, shift).chunk(self.heads, 2) for each in (image, *partners)]

        def attend(queries: tuple[Tensor, ...], keys: tuple[Tensor, ...]) -> Tensor:
            # Computing one head at a time avoids copying the queries and the keys.
            return reduce(torch.add, ((q @ k.mT).softmax(2) for q, k in zip(queries, keys, strict=True)))

        queries, *partner_queries = project(query, query @ self.norm.bias)
        keys, *partner_keys = project(self.key.weight, None)  # the softmax cancels a shift that all keys share
        return [(attend(queries, k), attend(q, keys)) for q, k in zip(partner_queries, partner_keys, strict=True)]


def transport(p: Tensor, q: Tensor) -> Tensor:
    """Returns the similarity E of two images' patches, under the optimal transport plan between their attention."""
    similarity = (p[:, 1:, 1:] + q[:, 1:, 1:].mT) / 2
    return (similarity * exact_plans(q[:, 0, 1:], p[:, 0, 1:], 1 - similarity)).sum((1, 2)).mean()


def exact_plans(supply: Tensor, demand: Tensor, cost: Tensor) -> Tensor:
    """Returns the optimal transport plan for each image. POT runs on the CPU, so the step waits for the GPU here."""
    import ot  # the import takes a second, and only training needs it

    def fetched(values: Tensor) -> Tensor:
        return values.detach().cpu().double().nan_to_num()  # the harness reports a diverged loss, so POT must not fail

    def masses(attention: Tensor) -> np.ndarray:
        shares = F.normalize(fetched(attention), p=1, dim=1) + 1e-5
        return (shares.shape[1] * F.normalize(shares, p=1, dim=1)).numpy()

    problems = zip(masses(supply), masses(demand), fetched(cost).numpy(), strict=True)
    plans = [ot.emd(*problem, center_dual=False, check_marginals=False) for problem in problems]
    return torch.from_numpy(np.stack(plans)).to(cost)


def patch_pooling(height: int, width: int) -> Tensor:
    """Returns the matrix that averages each 2 x 2 square of a grid of patches, and keeps token 0 unchanged."""
    patches = torch.eye(height * width).view(-1, height, width)
    return torch.block_diag(torch.ones(1), F.avg_pool2d(patches, 2, ceil_mode=True).flatten(1).T)


class ADE(Method):
    """ADE: disentangles attributes and objects by cross-attention between an image and its two partners."""

    class Config(Method.Config):
        """The hyperparameters of ADE."""

        head_width: PositiveInt = 64
        """The width of one attention head.

        If it does not divide the tokens' width, their greatest common divisor is used.
        """
        dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability in the three image embedders."""
        scale: PositiveFloat = 50
        """The factor on the cosine similarities in the cross-entropy losses."""
        transport_weight: NonNegativeFloat = 1
        """The weight of the earth mover's distance loss between attention maps. `0` turns it off."""
        heldout_classes: bool = False
        """If true, the unseen val and test pairs are also classes of the pair loss, as in the authors' closed world."""

    needs = Needs(inputs=("pooled", "maps"), partners=True)
    config: Config
    classes: Tensor
    pooling: Tensor | None

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return replace(cls.needs, heldout=config.heldout_classes)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        channels, height, width = task.input_shapes["maps"]
        head_width = math.gcd(channels, config.head_width)
        self.words = Words(task)
        self.pair_block, self.attr_block, self.obj_block = (Block(channels, head_width) for _ in range(3))
        self.pair_embedder = mlp(channels, 768, self.words.width, config.dropout)
        self.attr_embedder = mlp(channels, channels, self.words.width, config.dropout)
        self.obj_embedder = mlp(channels, 1024, self.words.width, config.dropout)
        self.composer = PairLinear(self.words.width, self.words.width)

        unseen = task.heldout if config.heldout_classes else task.seen[:0]
        if task.world == "open":
            unseen = pair_table(task, task.seen, torch.zeros(len(task.seen)), 1).nonzero()
        assert unseen is not None
        self.register_buffer("classes", torch.cat([task.seen, unseen]), persistent=False)
        pooling = patch_pooling(height, width) if 1 + height * width > MOST_TOKENS_TRANSPORTED else None
        self.register_buffer("pooling", pooling, persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.same_attr is not None and batch.same_obj is not None
        image, same_attr, same_obj = (self.tokens(each.x) for each in (batch, batch.same_attr, batch.same_obj))

        def classify(u: Tensor, classes: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(self.config.scale * cosines(u, classes), labels)

        def both_ways(block: Block, embedder: nn.Module, partner: Tokens, classes: Tensor, labels: Tensor) -> Tensor:
            there = embedder(block(image, partner))
            back = embedder(block(partner, image))
            return classify(there, classes, labels) + classify(back, classes, labels)

        u_c = self.pair_embedder(self.pair_block(image, image))
        losses = {
            "pair": classify(u_c, self.composer(self.words, self.classes), batch.pair),
            "attr": both_ways(self.attr_block, self.attr_embedder, same_attr, self.words.attrs, batch.attr),
            "obj": both_ways(self.obj_block, self.obj_embedder, same_obj, self.words.objs, batch.obj),
        }
        if self.config.transport_weight:
            losses["transport"] = self.config.transport_weight * (
                self.confusion(self.attr_block, image, same_attr, same_obj)
                + self.confusion(self.obj_block, image, same_obj, same_attr)
            )
        return losses

    def tokens(self, x: dict[str, Tensor]) -> Tokens:
        """Returns the global token and the patches of each image."""
        patches = x["maps"].flatten(2).mT
        # CLIP's pooled feature has another width than its patches, so the mean of the patches is used in its place.
        first = x["pooled"] if x["pooled"].shape[1] == patches.shape[2] else patches.mean(1)
        return Tokens(first, F.layer_norm(torch.cat([first[:, None], patches], dim=1), first.shape[1:]))

    def confusion(self, block: Block, image: Tokens, right: Tokens, wrong: Tokens) -> Tensor:
        """Returns how much better a block matches the image with the wrong partner than with the right one."""
        attentions = block.attentions(image, right, wrong)
        pooling = self.pooling
        if pooling is not None:
            attentions = [(pooling @ p @ pooling.T, pooling @ q @ pooling.T) for p, q in attentions]
        return transport(*attentions[1]) - transport(*attentions[0])

    def embed_images(self, x: dict[str, Tensor]) -> Tensor:
        image = self.tokens(x)
        u_c = self.pair_embedder(self.pair_block(image, image))
        u_a = self.attr_embedder(self.attr_block(image, image))
        u_o = self.obj_embedder(self.obj_block(image, image))
        return F.normalize(torch.stack([u_c, u_a, u_o], dim=1), dim=2)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return F.normalize(torch.stack([self.composer(self.words, pairs), *self.words(pairs)], dim=1), dim=2)

    def score(self, images: Tensor, pairs: Tensor) -> Tensor:
        return self.score_option(images, pairs, 1)

    def options(self) -> list[float]:
        return [tenths / 10 for tenths in range(10)]  # the values of beta, which is 1 in the plain score

    def score_option(self, images: Tensor, pairs: Tensor, option: float) -> Tensor:
        pair, attr, obj = torch.einsum("bkd,pkd->kbp", images, pairs)
        return pair + option * attr * obj
