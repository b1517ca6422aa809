"""CANet: Wang et al., "Learning Conditional Attributes for Compositional Zero-Shot Learning", CVPR 2023.

The object is recognised first. From it and the image, a hyper-network sets the channel gains of a small network that
embeds every attribute, so that "wet" may mean one thing on a dog and another on a road.
"""

from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Sizes, Task
from czsl_bench.layers import Words, cosines, mlp


class AttributeLearner(nn.Module):
    """Embeds attributes with the base learner L1, L2. For each image, the hyper-learner H1, H2 scales its channels."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.l1 = nn.Linear(width, 2 * width)
        self.h1 = nn.Linear(width, 2 * width)
        self.activation = nn.Sequential(nn.LayerNorm(2 * width), nn.ReLU(inplace=True), nn.Dropout(dropout))
        self.l2 = nn.Linear(2 * width, width)
        self.h2 = nn.Linear(width, width)

    def forward(self, prior: Tensor, attrs: Tensor) -> Tensor:
        """Turns [B, D] priors and [attrs, D] word vectors into the [B, attrs, D] conditional attribute embeddings."""
        hidden = self.activation(self.h1(prior)[:, None] * self.l1(attrs))
        return self.h2(prior)[:, None] * self.l2(hidden)


class CANet(Method):
    """CANet: embeds each attribute conditioned on the image and on the object that it recognises."""

    class Config(Method.Config):
        """The hyperparameters of CANet."""

        hidden: PositiveInt = 512
        """The hidden width of the three image embedders.

        If it is not set, it is the width of the backbone's feature.
        """
        dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability in all MLPs."""
        temperature: PositiveFloat = 0.05
        """The temperature that divides the cosine similarities in the losses (t)."""
        primitive_weight: NonNegativeFloat = 0.5
        """The weight of the attribute loss, and of the object loss."""
        alpha: float = Field(0.2, ge=0, le=1)
        """The weight of the attribute and object term in the score. The pair term has the weight 1 - alpha."""

    config: Config

    @classmethod
    def settings_for(cls, config: Config, sizes: Sizes) -> dict[str, Any]:
        return {} if "hidden" in config.model_fields_set else {"hidden": sizes.feature_dim}

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.words = Words(task)
        width = self.words.width
        dropout = config.dropout
        self.attr_embedder = mlp(task.feature_dim, config.hidden, width, dropout)
        self.obj_embedder = mlp(task.feature_dim, config.hidden, width, dropout)
        self.pair_embedder = mlp(task.feature_dim, config.hidden, width, dropout)
        self.composer = mlp(2 * width, 2 * width, width, dropout)
        self.prior = mlp(width + task.feature_dim, width, width, dropout)
        self.attr_learner = AttributeLearner(width, dropout)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        t = self.config.temperature
        weight = self.config.primitive_weight
        attr_cosines, obj_cosines = self.primitive_cosines(batch.x)
        pair_cosines = cosines(self.pair_embedder(batch.x), self.compose(self.seen))
        return {
            "pair": F.cross_entropy(pair_cosines / t, batch.pair),
            "attr": weight * F.cross_entropy(attr_cosines / t, batch.attr),
            "obj": weight * F.cross_entropy(obj_cosines / t, batch.obj),
        }

    def compose(self, pairs: Tensor) -> Tensor:
        """Returns the embeddings of [P, 2] pairs, before normalisation."""
        return self.composer(torch.cat(self.words(pairs), dim=1)).relu()

    def primitive_cosines(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each image's cosine similarities with all attributes and with all objects."""
        obj_cosines = cosines(self.obj_embedder(x), self.words.objs)
        # The predicted object is used in training too, and never the label.
        recognised = self.words.objs.index_select(0, obj_cosines.argmax(1))
        prior = self.prior(torch.cat([recognised, x], dim=1)).relu()
        conditional = self.attr_learner(prior, self.words.attrs)
        u_a = F.normalize(self.attr_embedder(x), dim=1)
        attr_cosines = (conditional @ u_a[:, :, None])[:, :, 0] / conditional.norm(dim=2).clamp(min=1e-12)
        return attr_cosines, obj_cosines

    def embed_images(self, x: Tensor) -> tuple[Tensor, ...]:
        return F.normalize(self.pair_embedder(x), dim=1), *self.primitive_cosines(x)

    def embed_pairs(self, pairs: Tensor) -> tuple[Tensor, ...]:
        return F.normalize(self.compose(pairs), dim=1), *pairs.unbind(1)

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        u_c, attr_cosines, obj_cosines = images
        g, attr, obj = pairs
        p_pair, p_attr, p_obj = ((1 + cosine) / 2 for cosine in (u_c @ g.T, attr_cosines, obj_cosines))
        return p_pair.lerp(p_attr.index_select(1, attr) * p_obj.index_select(1, obj), self.config.alpha)
