"""AttrOp: Nagarajan and Grauman, "Attributes as Operators", ECCV 2018.

An attribute is a matrix that transforms an object's vector. Regularisers encourage the matrices to be invertible and to
commute.
"""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Task
from czsl_bench.layers import (
    choose,
    grouped_product,
    grouped_solve,
    lr_groups,
    masked_mean,
    other_pairs,
    pair_table,
    triplet,
)


class Operators(nn.Module):
    """One trainable matrix M_a for each attribute a. It starts as the identity."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.matrices = nn.Parameter(torch.eye(width).repeat(count, 1, 1))

    def forward(self, attr: Tensor, vectors: Tensor) -> Tensor:
        """Applies each vector's attribute: ReLU(M_a v)."""
        return grouped_product(self.matrices, attr, vectors).relu()

    def undo(self, attr: Tensor, vectors: Tensor) -> Tensor:
        """Removes each vector's attribute: ReLU(M_a^-1 v)."""
        return grouped_solve(self.matrices, attr, vectors).relu()


class AttrOp(Method):
    """AttrOp: represents each attribute as a matrix that transforms an object's vector."""

    class Config(Method.Config):
        """The hyperparameters of AttrOp."""

        margin: NonNegativeFloat = 0.5
        """The margin of the triplet losses."""
        aux_weight: NonNegativeFloat = 1000
        """The weight of the auxiliary loss, which classifies the attribute and the object from a pair's embedding."""
        inverse_weight: NonNegativeFloat = 1
        """The weight of the inverse loss, which replaces an image's attribute by another one."""
        commutativity_weight: NonNegativeFloat = 1
        """The weight of the loss that makes the order of two attributes irrelevant."""
        operator_lr_share: PositiveFloat = 0.1
        """The learning rate of the attribute matrices, as a fraction of `train.lr`."""

    closed_vocabulary = True
    config: Config
    attrs_of_obj: Tensor

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        width = task.obj_vectors.shape[1]
        self.image_embedder = nn.Sequential(nn.Linear(task.feature_dim, width), nn.ReLU())
        self.objs = nn.Parameter(task.obj_vectors.clone())
        self.operators = Operators(len(task.attrs), width)
        self.attr_head = nn.Linear(width, len(task.attrs))
        self.obj_head = nn.Linear(width, len(task.objs))
        trained = pair_table(task, task.seen, torch.ones(len(task.seen)), 0)
        self.register_buffer("attrs_of_obj", trained.T.contiguous(), persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        a = batch.attr
        o = batch.obj
        # b and c are two attributes, other than a, that were seen with the object o.
        others = self.attrs_of_obj[o].scatter(1, a[:, None], 0)
        has_other = others.any(dim=1)
        b = choose(batch, "b", others)
        c = choose(batch, "c", others)
        wrong_a, wrong_o = self.seen[other_pairs(batch, len(self.seen))[:, 0]].unbind(1)

        u = self.embed_images(batch.x)
        e = self.objs.index_select(0, torch.cat([o, wrong_o, o, o]))
        g_a, g_wrong, g_b, g_c = self.operators(torch.cat([a, wrong_a, b, c]), e).chunk(4)
        undone = self.operators.undo(a, u) if config.inverse_weight else u
        swapped, a_after_c, c_after_a = self.operators(torch.cat([b, a, c]), torch.cat([undone, g_c, g_a])).chunk(3)

        aux = F.cross_entropy(self.attr_head(g_a), a) + F.cross_entropy(self.obj_head(g_a), o)
        inverse = triplet(swapped, g_b, g_a, config.margin)
        commutativity = (a_after_c - c_after_a).square().sum(dim=1)
        return {
            "triplet": triplet(u, g_a, g_wrong, config.margin).mean(),
            "aux": config.aux_weight * aux,
            "inverse": config.inverse_weight * masked_mean(inverse, has_other),
            "commutativity": config.commutativity_weight * masked_mean(commutativity, has_other),
        }

    def embed_images(self, x: Tensor) -> Tensor:
        return self.image_embedder(x)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return self.operators(pairs[:, 0], self.objs[pairs[:, 1]])

    def score(self, images: Tensor, pairs: Tensor) -> Tensor:
        return -torch.cdist(images, pairs)

    def param_groups(self, lr: float) -> list[dict[str, Any]]:
        return lr_groups(self, lr, {self.operators: lr * self.config.operator_lr_share})
