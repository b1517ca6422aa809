"""IVR: Zhang et al., "Learning Invariant Visual Representations for Compositional Zero-Shot Learning", ECCV 2022.

IVR treats objects as the domains in which an attribute is seen, and attributes as the domains of an object. Two
classifiers get the same label in two domains. The channels on which they disagree are masked, and a loss makes their
gradients similar.
"""

from dataclasses import replace
from typing import Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Needs, Task
from czsl_bench.layers import PairLinear, Words, batch_mean, masked_mean, mlp, pair_table


class Domain(NamedTuple):
    """The embeddings of a batch of partners, with either their attribute labels or their object labels."""

    z: Tensor
    labels: Tensor
    found: Tensor


def cross_entropy(logits: Tensor, labels: Tensor, found: Tensor) -> Tensor:
    """Returns the mean cross-entropy over the samples where `found` is true."""
    return masked_mean(F.cross_entropy(logits, labels, reduction="none"), found)


class Side(nn.Module):
    """The layers and losses for one kind of label: the attributes or the objects."""

    def __init__(self, classes: int, width: int, kept_channels: int, dropout: float) -> None:
        super().__init__()
        self.kept_channels = kept_channels
        self.disentangler = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout)
        )
        self.classifier = nn.Linear(width, classes)  # C
        self.partner_classifier = nn.Linear(width, classes)  # C'

    def forward(self, z: Tensor, labels: Tensor, same: Domain, other: Domain) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the plain, masked and gradient losses. `same` has the image's label, and `other` has another."""
        h = self.disentangler(z)
        h_same = self.disentangler(same.z)
        h_other = self.disentangler(other.z)
        plain = (
            F.cross_entropy(self.classifier(h), labels)
            + cross_entropy(self.partner_classifier(h_same), labels, same.found)
            + cross_entropy(self.classifier(h_other), other.labels, other.found)
        )
        mask = self.invariant_channels().index_select(0, labels)
        loss, gradient = self.loss_and_gradient(self.classifier, mask * h, same)
        partner_loss, partner_gradient = self.loss_and_gradient(self.partner_classifier, mask * h_same, same)
        return plain, loss + partner_loss, (gradient - partner_gradient).square().sum() / 2

    def invariant_channels(self) -> Tensor:
        """Returns a [classes, width] mask that is 1 for the channels where the two classifiers differ least."""
        gaps = (self.classifier.weight - self.partner_classifier.weight).detach().abs()
        return torch.zeros_like(gaps).scatter(1, gaps.topk(self.kept_channels, largest=False).indices, 1)

    def loss_and_gradient(self, classifier: nn.Linear, h: Tensor, same: Domain) -> tuple[Tensor, Tensor]:
        """Returns the cross-entropy, and its [classes, width + 1] gradient for the weights and bias in closed form."""
        logits = classifier(h)
        errors = logits.softmax(1) - torch.zeros_like(logits).scatter(1, same.labels[:, None], 1)
        total = (errors * same.found[:, None]).T @ F.pad(h, (0, 1), value=1)
        # Each rank passes its sum and its count as one sample, which avoids an outer product for every image.
        total, count = (batch_mean(each[None], same.found.new_ones(1)) for each in (total, same.found.float().sum()))
        return cross_entropy(logits, same.labels, same.found), total / count.where(count > 0, 1)

    def probabilities(self, z: Tensor) -> Tensor:
        """Returns the [B, classes] probabilities of the labels."""
        return self.classifier(self.disentangler(z)).softmax(1)


class IVR(Method):
    """IVR: learns attribute features that do not depend on the object, and the reverse."""

    class Config(Method.Config):
        """The hyperparameters of IVR."""

        hidden: PositiveInt = 1024
        """The hidden width of the image embedder."""
        width: PositiveInt = 300
        """The width of the image embeddings, and of the randomly initialised attribute and object vectors."""
        kept_channels: PositiveInt = 250
        """The number of channels that the mask keeps for each class. It can be at most `width`."""
        dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability in the image embedder and the two disentanglers."""
        scale: PositiveFloat = 20
        """The factor on the similarities in the pair loss."""
        normalize_along: Literal["channels", "pairs"] = "channels"
        """How the pair embeddings g are normalised.

        `"channels"` gives a cosine similarity. `"pairs"` divides each coordinate by its norm over the training pairs,
        as the released code does.
        """
        masked_weight: NonNegativeFloat = 1
        """The weight of the classification losses on the masked features."""
        gradient_weight: NonNegativeFloat = 10
        """The weight of the loss on the difference between the two classifiers' gradients."""

        @model_validator(mode="after")
        def _enough_channels(self) -> Self:
            if self.kept_channels > self.width:
                raise ValueError(f"method.kept_channels can be at most method.width, {self.width}")
            return self

    needs = Needs(partners=True)
    closed_vocabulary = True
    config: Config
    seen_row: Tensor

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        width = config.width
        attrs = torch.randn(len(task.attrs), width)
        objs = torch.randn(len(task.objs), width)
        self.words = Words(replace(task, attr_vectors=attrs, obj_vectors=objs))
        self.embedder = mlp(task.feature_dim, config.hidden, width, config.dropout)
        self.composer = PairLinear(width, width)
        self.attr_side = Side(len(task.attrs), width, config.kept_channels, config.dropout)
        self.obj_side = Side(len(task.objs), width, config.kept_channels, config.dropout)
        self.register_buffer("seen_row", pair_table(task, task.seen, torch.arange(len(task.seen)), 0), persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        by_attr = batch.same_attr
        by_obj = batch.same_obj
        assert by_attr is not None and by_obj is not None
        z, z_attr, z_obj = (self.embedder(images.x) for images in (batch, by_attr, by_obj))

        classes = self.config.scale * self.compose(self.seen).T
        pair = F.cross_entropy(F.normalize(z, dim=1) @ classes, batch.pair)
        for embedded, partner in ((z_attr, by_attr), (z_obj, by_obj)):
            labels = self.seen_row[partner.attr, partner.obj]
            pair = pair + cross_entropy(F.normalize(embedded, dim=1) @ classes, labels, partner.found)

        attr_losses = self.attr_side(
            z, batch.attr, Domain(z_attr, by_attr.attr, by_attr.found), Domain(z_obj, by_obj.attr, by_obj.found)
        )
        obj_losses = self.obj_side(
            z, batch.obj, Domain(z_obj, by_obj.obj, by_obj.found), Domain(z_attr, by_attr.obj, by_attr.found)
        )
        plain, masked, gradient = (attr + obj for attr, obj in zip(attr_losses, obj_losses, strict=True))
        return {
            "pair": pair,
            "plain": plain,
            "masked": self.config.masked_weight * masked,
            "gradient": self.config.gradient_weight * gradient,
        }

    def compose(self, pairs: Tensor) -> Tensor:
        """Returns the embeddings of [P, 2] pairs, normalised as `normalize_along` says."""
        g = self.composer(self.words, pairs)
        if self.config.normalize_along == "channels":
            return F.normalize(g, dim=1)
        return g / self.composer(self.words, self.seen).norm(dim=0)

    def embed_images(self, x: Tensor) -> tuple[Tensor, ...]:
        z = self.embedder(x)
        return F.normalize(z, dim=1), self.attr_side.probabilities(z), self.obj_side.probabilities(z)

    def embed_pairs(self, pairs: Tensor) -> tuple[Tensor, ...]:
        return self.compose(pairs), *pairs.unbind(1)

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        z, p_attr, p_obj = images
        g, attr, obj = pairs
        return z @ g.T + p_attr.index_select(1, attr) * p_obj.index_select(1, obj)
