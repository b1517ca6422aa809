"""SymNet: Li, Xu, Mao and Lu, "Symmetry and Group in Attribute-Object Compositions", CVPR 2020.

Two networks add and remove an attribute, under the axioms of a group. An image has an attribute if adding it
moves the image less than removing it does.
"""

from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Task
from czsl_bench.layers import choose, lr_groups, pair_table


class Layer(nn.Module):
    """A linear layer without bias, followed by a BatchNorm with a learned shift and no scale."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(outputs, inputs)))
        self.norm = nn.BatchNorm1d(outputs, eps=1e-3, momentum=0.05)
        self.norm.weight.requires_grad_(False)  # the scale stays 1

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(F.linear(x, self.weight))


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Returns two of SymNet's layers with a ReLU between them."""
    return nn.Sequential(Layer(inputs, hidden), nn.ReLU(), Layer(hidden, outputs))


class Transformer(nn.Module):
    """The network that adds or removes an attribute: T(f, a) = MLP([f * (1 + sigmoid(MLP'(v_a))); v_a])."""

    def __init__(self, width: int, attr_width: int, hidden: int, attention_hidden: int) -> None:
        super().__init__()
        self.attention = mlp(attr_width, attention_hidden, width)
        self.hidden = Layer(width + attr_width, hidden)
        self.output = Layer(hidden, width)

    def forward(self, f: Tensor, v: Tensor) -> Tensor:
        attended = f * (1 + self.attention(v).sigmoid())
        return self.output(self.hidden(torch.cat([attended, v], dim=1)).relu())

    def moves(self, f: Tensor, all_v: Tensor) -> Tensor:
        """Returns the [B, attrs] distances |T(f, i) - f| for every attribute i.

        The terms that depend only on the attribute are computed once for all images.
        """
        for_f, for_v = self.hidden.weight.split([f.shape[1], all_v.shape[1]], dim=1)
        attended = f[:, None] * (1 + self.attention(all_v).sigmoid())
        hidden = F.linear(attended, for_f).add_(F.linear(all_v, for_v)).flatten(0, 1)
        moved = self.output(self.hidden.norm(hidden).relu_()).view_as(attended)
        return (moved - f[:, None]).norm(dim=2)


def distance(u: Tensor, w: Tensor) -> Tensor:
    """Returns the Euclidean distance between corresponding rows."""
    return (u - w).norm(dim=1)


def class_weights(images_in_class: Tensor) -> Tensor:
    """Returns each class's loss weight, which is -log of its fraction of the training images."""
    return -(images_in_class.clamp(min=1) / images_in_class.sum()).log()


class SymNet(Method):
    """SymNet: learns to add and to remove attributes, and recognises an attribute by how far each moves the image."""

    class Config(Method.Config):
        """The hyperparameters of SymNet."""

        attr_input: Literal["words", "one-hot"] = "words"
        """The fixed vector that represents an attribute: its word vector, or a one-hot vector."""
        hidden: PositiveInt = 768
        """The hidden width of the networks that add and remove an attribute (T+ and T-)."""
        head_hidden: PositiveInt = 512
        """The hidden width of the attention MLP, and of the attribute and object heads (MLP', p_A and p_O)."""
        object_hidden: PositiveInt = 1024
        """The hidden width of the separate object classifier that the score uses (q)."""
        object_lr: PositiveFloat = 3e-3
        """The learning rate of the separate object classifier (q)."""
        margin: NonNegativeFloat = 0.3
        """The margin of the triplet loss (m)."""
        attr_weight: NonNegativeFloat = 1
        """The weight of the attribute classification loss."""
        obj_weight: NonNegativeFloat = 0.01
        """The weight of the object classification loss."""
        triplet_weight: NonNegativeFloat = 1
        """The weight of the triplet loss."""
        symmetry_weight: NonNegativeFloat = 0.02
        """The weight of the symmetry loss: adding a present attribute, or removing an absent one, should change
        nothing.
        """
        axioms_weight: NonNegativeFloat = 0.02
        """The weight of the losses for the group axioms: closure, invertibility and commutativity."""

    closed_vocabulary = True
    config: Config
    v: Tensor
    images_by_obj: Tensor
    w_attr: Tensor
    w_obj: Tensor

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        width = task.attr_vectors.shape[1]
        v = task.attr_vectors if config.attr_input == "words" else torch.eye(len(task.attrs))
        self.embedder = Layer(task.feature_dim, width)
        self.add = Transformer(width, v.shape[1], config.hidden, config.head_hidden)
        self.remove = Transformer(width, v.shape[1], config.hidden, config.head_hidden)
        self.attr_head = mlp(width, config.head_hidden, len(task.attrs))
        self.obj_head = mlp(width, config.head_hidden, len(task.objs))
        self.object_classifier = mlp(task.feature_dim, config.object_hidden, len(task.objs))  # q

        images = pair_table(task, task.seen, task.seen_counts.float(), 0)
        self.register_buffer("v", v, persistent=False)
        self.register_buffer("images_by_obj", images.T.contiguous(), persistent=False)
        self.register_buffer("w_attr", class_weights(images.sum(1)), persistent=False)
        self.register_buffer("w_obj", class_weights(images.sum(0)), persistent=False)

    def other_attr(self, batch: Batch) -> Tensor:
        """Draws b: the attribute of another image of the same object, or any other attribute if there is none."""
        weights = self.images_by_obj[batch.obj].scatter(1, batch.attr[:, None], 0)
        anything = torch.ones_like(weights).scatter(1, batch.attr[:, None], 0)
        return choose(batch, "b", weights.where(weights.any(dim=1, keepdim=True), anything))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        add = self.add
        remove = self.remove
        a = self.v[batch.attr]
        b = self.v[self.other_attr(batch)]
        f = self.embedder(batch.x)
        plus_a = add(f, a)
        minus_a = remove(f, a)
        plus_b = add(f, b)
        minus_b = remove(f, b)

        symmetry = distance(plus_a, f) + distance(minus_b, f)
        closure = distance(remove(plus_a, a), minus_a) + distance(add(minus_b, b), plus_b)
        invertibility = distance(add(minus_a, a), f) + distance(remove(plus_b, b), f)
        commutativity = distance(remove(plus_a, b), add(minus_b, a))
        has_a = F.relu(distance(plus_a, f) - distance(minus_a, f) + config.margin)
        lacks_b = F.relu(distance(minus_b, f) - distance(plus_b, f) + config.margin)

        def attr_ce(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, batch.attr, reduction="none")

        def obj_ce(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, batch.obj, reduction="none")

        # Compute -log(1 - p) from the other classes' logits, so that it stays finite when p is close to 1.
        removed = self.attr_head(minus_a)
        is_gone = removed.logsumexp(1) - removed.scatter(1, batch.attr[:, None], -torch.inf).logsumexp(1)
        attr = attr_ce(self.attr_head(f)) + is_gone + attr_ce(-add.moves(f, self.v)) + attr_ce(remove.moves(f, self.v))
        obj = obj_ce(self.obj_head(f)) + obj_ce(self.obj_head(minus_a)) + obj_ce(self.obj_head(plus_b))
        return {
            "attribute": config.attr_weight * (self.w_attr[batch.attr] * attr).mean(),
            "object": config.obj_weight * (self.w_obj[batch.obj] * obj).mean(),
            "triplet": config.triplet_weight * (has_a + lacks_b).mean(),
            "symmetry": config.symmetry_weight * symmetry.mean(),
            "axioms": config.axioms_weight * (closure + invertibility + commutativity).mean(),
            "object classifier": (self.w_obj[batch.obj] * obj_ce(self.object_classifier(batch.x))).mean(),
        }

    def embed_images(self, x: Tensor) -> tuple[Tensor, Tensor]:
        f = self.embedder(x)
        p_attr = (self.remove.moves(f, self.v) - self.add.moves(f, self.v)).softmax(1)
        return p_attr, self.object_classifier(x).softmax(1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return pairs

    def score(self, images: tuple[Tensor, Tensor], pairs: Tensor) -> Tensor:
        p_attr, p_obj = images
        return p_attr[:, pairs[:, 0]] * p_obj[:, pairs[:, 1]]

    def param_groups(self, lr: float) -> list[dict[str, Any]]:
        return lr_groups(self, lr, {self.object_classifier: self.config.object_lr})
