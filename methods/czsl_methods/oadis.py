"""OADis: Saini, Pham and Shrivastava, "Disentangling Visual Embeddings for Attributes and Objects", CVPR 2022.

An image is compared with a partner of the same attribute and with one of the same object. What they share and
what is left over give attribute and object features, whose losses regularise a cosine classifier over pairs.
"""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Heatmap, Method, Needs, Retrieval, Task
from czsl_bench.layers import (
    Words,
    cosines,
    lr_groups,
    masked_batch_norm,
    masked_mean,
    pair_table,
    where_counted,
)

ComposerKind = Literal["linear", "mlp", "object-conditioned", "object-conditioned-light"]
NO_ROW = -1


class Composer(nn.Module):
    """Embeds a pair as w(a, o), from [e_o; c]. The context c is e_a, or e_a conditioned on the object."""

    def __init__(self, kind: ComposerKind, width: int, dropout: float) -> None:
        super().__init__()
        self.conditioned = kind.startswith("object-conditioned")
        context = 2 * width if kind == "object-conditioned" else width
        if self.conditioned:
            self.attr_gate = nn.Sequential(nn.Linear(width, context), nn.ReLU())
            self.obj_gate = nn.Sequential(nn.Linear(width, context), nn.ReLU())
        self.mix = nn.Sequential(nn.Linear(context, context), nn.ReLU()) if context > width else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.output: nn.Module = (
            nn.Sequential(nn.Linear(width + context, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            if kind in ("mlp", "object-conditioned")
            else nn.Linear(width + context, width)
        )

    def forward(self, words: Words, pairs: Tensor) -> Tensor:
        context, e_o = words(pairs)  # the context starts as e_a
        if self.conditioned:
            attrs = self.attr_gate(words.attrs)
            objs = self.obj_gate(words.objs)
            context = self.mix(attrs.index_select(0, pairs[:, 0]) * objs.index_select(0, pairs[:, 1]))
        return self.output(self.dropout(torch.cat([e_o, context], dim=1)))


class Encoder(nn.Module):
    """Encodes [B, C, H, W] maps as [B, positions, channels]. The maps are channels-last, so they are not copied."""

    def __init__(self, feature_dim: int, channels: int, dropout: float) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(feature_dim, channels, 1, bias=False)
        self.norm = nn.BatchNorm1d(channels)
        self.dropout = nn.Dropout(dropout)

    def forward(self, maps: Tensor, counted: Tensor | None = None) -> Tensor:
        positions = self.convolution(maps).flatten(2).transpose(1, 2)
        if counted is not None and self.norm.training:
            f = masked_batch_norm(self.norm, positions, counted).relu_()
        else:
            f = self.norm(positions.flatten(0, 1)).relu_().unflatten(0, positions.shape[:2])
        return f * self.dropout(f.new_ones(len(f), 1, f.shape[2])) if self.training else f


class Affinity(NamedTuple):
    """Three maps over positions, each summing to 1, for an image f and a partner g."""

    m_f: Tensor  # where f is like g
    m_g: Tensor  # where g is like f
    d_g: Tensor  # where g is unlike f


class Parts(NamedTuple):
    """The attribute and object features that the affinities with the two partners separate."""

    image_attr: Tensor
    image_obj: Tensor
    shared_attr: Tensor  # from the partner with the same attribute
    shared_obj: Tensor  # from the partner with the same object
    other_attr: Tensor  # what is left of the partner with the same object
    other_obj: Tensor  # what is left of the partner with the same attribute


def pool(f: Tensor, *maps: Tensor) -> tuple[Tensor, ...]:
    """Returns the sum of [B, positions, channels] features over positions, weighted by each of the maps."""
    return (torch.stack(maps, dim=1) @ f).unbind(1)


class OADis(Method):
    """OADis: disentangles attribute and object features by comparing an image with two partner images."""

    class Config(Method.Config):
        """The hyperparameters of OADis."""

        channels: PositiveInt = 2048
        """The number of channels of the image encoder (n)."""
        channel_dropout: float = Field(0.3, ge=0, lt=1)
        """The probability of dropping a whole channel in the image encoder."""
        composer: ComposerKind = "object-conditioned"
        """The network that composes a pair from two word vectors.

        `"linear"` and `"mlp"` take the concatenated vectors. `"object-conditioned"` and its smaller version
        `"object-conditioned-light"` first condition the attribute on the object.
        """
        word_dropout: float = Field(0.05, ge=0, lt=1)
        """The dropout probability in the composer, and on the word vectors of the attribute and object classifiers."""
        word_lr: NonNegativeFloat = 2.5e-6
        """The learning rate of the word vectors."""
        temperature: PositiveFloat = 0.05
        """The temperature that divides the cosine similarities in every classifier."""
        similarity_sharpness: PositiveFloat = 10
        """The inverse temperature of the softmax that finds the similar regions of two images (lambda)."""
        difference_sharpness: PositiveFloat = 10
        """The inverse temperature of the softmax that finds the dissimilar regions of two images (gamma)."""
        attr_weight: NonNegativeFloat = 0.25
        """The weight of the attribute loss."""
        obj_weight: NonNegativeFloat = 0.25
        """The weight of the object loss."""
        seen_weight: NonNegativeFloat = 0.05
        """The weight of the loss on the image's own pair, recomposed from the two partners' features."""
        hallucinated_weight: NonNegativeFloat = 0.05
        """The weight of the loss on the hallucinated pair, which has the partners' other attribute and other object.

        `0` turns the loss off, and the method then does not need the names of the unseen pairs.
        """

    needs = Needs(maps=True, partners=True, heldout=True)
    config: Config
    heldout: Tensor
    seen_row: Tensor
    heldout_row: Tensor

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return replace(cls.needs, heldout=config.hallucinated_weight > 0)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.words = Words(task)
        width = self.words.width
        self.encoder = Encoder(task.feature_dim, config.channels, config.channel_dropout)
        self.image_embedder = nn.Linear(config.channels, width)
        self.composer = Composer(config.composer, width, config.word_dropout)
        self.attr_embedder = nn.Linear(config.channels, width)  # P_attr
        self.obj_embedder = nn.Linear(config.channels, width)  # P_obj
        self.attr_classes = nn.Sequential(nn.Dropout(config.word_dropout), nn.Linear(width, width))
        self.obj_classes = nn.Sequential(nn.Dropout(config.word_dropout), nn.Linear(width, width))
        self.recomposer = nn.Linear(2 * width, width)  # Q

        heldout = task.seen[:0] if task.heldout is None else task.heldout
        self.register_buffer("heldout", heldout, persistent=False)
        for name, pairs in (("seen_row", task.seen), ("heldout_row", heldout)):
            self.register_buffer(name, pair_table(task, pairs, torch.arange(len(pairs)), NO_ROW), persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.same_attr is not None and batch.same_obj is not None
        config = self.config
        f = self.encoder(batch.x)
        w_seen = self.composer(self.words, self.seen)
        cls = self.classify(self.image_embedder(f.mean(1)), w_seen, batch.pair).mean()

        # A sample that lacks a partner is left out of the other losses, and of the partners' BatchNorm statistics.
        paired = batch.same_attr.found & batch.same_obj.found
        parts, _, _ = self.disentangle(f, batch.same_attr.x, batch.same_obj.x, paired)

        w_attr = self.attr_classes(self.words.attrs)
        w_obj = self.obj_classes(self.words.objs)
        a = batch.attr
        o = batch.obj
        attr = (self.classify(parts.image_attr, w_attr, a) + self.classify(parts.shared_attr, w_attr, a)) / 2
        obj = (self.classify(parts.image_obj, w_obj, o) + self.classify(parts.shared_obj, w_obj, o)) / 2
        seen = self.classify(self.recompose(parts.shared_attr, parts.shared_obj), w_seen, batch.pair)
        losses = {
            "cls": cls,
            "attr": config.attr_weight * masked_mean(attr, paired),
            "obj": config.obj_weight * masked_mean(obj, paired),
            "seen": config.seen_weight * masked_mean(seen, paired),
        }
        if config.hallucinated_weight:
            hallucinated = self.recompose(parts.other_attr, parts.other_obj)
            unseen = cls.new_zeros(())
            for w, row_of in ((w_seen, self.seen_row), (self.composer(self.words, self.heldout), self.heldout_row)):
                label = row_of[batch.same_obj.attr, batch.same_attr.obj]
                known = paired & (label != NO_ROW)
                if len(w):
                    unseen = unseen + masked_mean(self.classify(hallucinated, w, label.clamp(min=0)), known)
            losses["hallucinated"] = config.hallucinated_weight * unseen
        return losses

    def classify(self, v: Tensor, classes: Tensor, labels: Tensor) -> Tensor:
        """Returns each sample's cross-entropy under a cosine classifier."""
        return F.cross_entropy(cosines(v, classes) / self.config.temperature, labels, reduction="none")

    def recompose(self, attr: Tensor, obj: Tensor) -> Tensor:
        """Returns the pair embedding of an attribute feature and an object feature."""
        return self.recomposer(torch.cat([attr, obj], dim=1))

    def affinity(self, f: Tensor, g: Tensor, f_lengths: Tensor) -> Affinity:
        """Compares each position of the image f with each position of its partner g."""
        # Dividing the small matrix by the lengths is cheaper than normalising the features.
        lengths = f_lengths[:, :, None] * g.norm(dim=2).clamp(min=1e-12)[:, None, :]
        similarity = f @ g.transpose(1, 2) / lengths
        alike = self.config.similarity_sharpness * similarity
        unlike = -self.config.difference_sharpness * similarity
        return Affinity(alike.softmax(1).mean(2), alike.softmax(2).mean(1), unlike.softmax(2).mean(1))

    def disentangle(self, f: Tensor, x_attr: Tensor, x_obj: Tensor, paired: Tensor) -> tuple[Parts, Affinity, Affinity]:
        """Returns the separated features, and the affinities with the same-attribute and the same-object partner."""
        f_attr = where_counted(self.encoder, x_attr, paired)
        f_obj = where_counted(self.encoder, x_obj, paired)
        f_lengths = f.norm(dim=2).clamp(min=1e-12)
        by_attr = self.affinity(f, f_attr, f_lengths)
        by_obj = self.affinity(f, f_obj, f_lengths)
        image_attr, image_obj = pool(f, by_attr.m_f, by_obj.m_f)
        shared_attr, other_obj = pool(f_attr, by_attr.m_g, by_attr.d_g)
        shared_obj, other_attr = pool(f_obj, by_obj.m_g, by_obj.d_g)
        attr = self.attr_embedder
        obj = self.obj_embedder
        parts = Parts(
            attr(image_attr), obj(image_obj), attr(shared_attr), obj(shared_obj), attr(other_attr), obj(other_obj)
        )
        return parts, by_attr, by_obj

    def embed_images(self, x: Tensor) -> Tensor:
        return F.normalize(self.image_embedder(self.encoder(x).mean(1)), dim=1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return F.normalize(self.composer(self.words, pairs), dim=1)

    def param_groups(self, lr: float) -> list[dict[str, Any]]:
        return lr_groups(self, lr, {self.words: self.config.word_lr})

    def pictures(self, batch: Batch) -> list[Heatmap | Retrieval]:
        assert batch.same_attr is not None and batch.same_obj is not None
        every = torch.ones_like(batch.same_attr.found)
        parts, by_attr, by_obj = self.disentangle(self.encoder(batch.x), batch.same_attr.x, batch.same_obj.x, every)
        grid = batch.x.shape[2:]
        hallucinated = torch.stack([batch.same_obj.attr, batch.same_attr.obj], dim=1)
        return [
            Heatmap("shared attribute", "image", by_attr.m_f.unflatten(1, grid)),
            Heatmap("shared attribute", "same_attr", by_attr.m_g.unflatten(1, grid)),
            Heatmap("other object", "same_attr", by_attr.d_g.unflatten(1, grid)),
            Heatmap("shared object", "image", by_obj.m_f.unflatten(1, grid)),
            Heatmap("shared object", "same_obj", by_obj.m_g.unflatten(1, grid)),
            Heatmap("other attribute", "same_obj", by_obj.d_g.unflatten(1, grid)),
            Retrieval("hallucinated", hallucinated, self.recompose(parts.other_attr, parts.other_obj)),
        ]
