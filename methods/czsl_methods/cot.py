"""CoT: Kim et al., "Hierarchical Visual Primitive Experts for Compositional Zero-Shot Learning", ICCV 2023.

An object expert reads the backbone's last feature. It guides an attribute expert's attention over three earlier
stages. Late in training, images are mixed with partners of rare attributes, to make virtual pairs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Needs, Partner, Sizes, Task
from czsl_bench.layers import Words, cosines, lr_groups, pair_table

STAGES = ("stage3", "stage2", "stage1")
# The fraction of the authors' late steps that have partners. In those steps, half of the images are partners.
LATE_SHARE = 0.5


class ObjectGuidedAttention(nn.Module):
    """Computes the mean of F + s * c * F for one stage's map F, with a channel gate c and a spatial gate s.

    The products are ordered so that no intermediate tensor is as large as F.
    """

    def __init__(self, channels: int, width: int, momentum: float) -> None:
        super().__init__()
        hidden = width + channels // 16
        self.channel_gate = nn.Sequential(
            nn.Linear(width + channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid()
        )
        self.spatial_gate = nn.Sequential(
            nn.Conv2d(2, 1, 3, padding=1, bias=False), nn.BatchNorm2d(1, momentum=momentum), nn.Sigmoid()
        )

    def forward(self, stage: Tensor, u_o: Tensor) -> Tensor:
        positions = stage.flatten(2).mT  # [B, H * W, C]
        mean = positions.mean(1)
        c = self.channel_gate(torch.cat([u_o, mean], dim=1))
        gated = (c[:, None] @ positions.mT / c.shape[1]).unflatten(2, stage.shape[2:])
        s = self.spatial_gate(torch.cat([u_o.mean(1).view(-1, 1, 1, 1).expand_as(gated), gated], dim=1))
        return mean + c * (s.flatten(2) @ positions)[:, 0] / positions.shape[1]


class Composer(nn.Module):
    """The network g, which embeds a pair from its concatenated word vectors [e_o; e_a]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList([nn.Linear(2 * width, 3 * width), nn.Linear(3 * width, 2 * width)])
        self.norms: Any = nn.ModuleList([nn.BatchNorm1d(3 * width), nn.BatchNorm1d(2 * width)])
        self.output = nn.Linear(2 * width, width)

    def forward(self, e_a: Tensor, e_o: Tensor, virtual: bool = False) -> Tensor:
        """Embeds pairs. Virtual pairs use their own batch statistics, and do not update the running statistics."""
        h = torch.cat([e_o, e_a], dim=1)
        for linear, norm in zip(self.hidden, self.norms, strict=True):
            if virtual and norm.training:
                h = F.batch_norm(linear(h), None, None, norm.weight, norm.bias, training=True).relu()
            else:
                h = norm(linear(h)).relu()
        return self.output(h)


class CoT(Method):
    """CoT: an object expert guides an attribute expert, and rare attributes are mixed into images late in training."""

    class Config(Method.Config):
        """The hyperparameters of CoT."""

        dropout: float = Field(0.2, ge=0, lt=1)
        """The dropout probability at the input of the pair embedder."""
        gate_momentum: float = Field(0.01, gt=0, le=1)
        """The momentum of the BatchNorm in the spatial gates."""
        word_lr: NonNegativeFloat = 2.5e-6
        """The learning rate of the word vectors."""
        temperature: PositiveFloat = 0.05
        """The temperature that divides the cosine similarities in the pair, attribute and object losses."""
        attr_weight: NonNegativeFloat = 0.6
        """The weight of the attribute loss."""
        obj_weight: NonNegativeFloat = 0.4
        """The weight of the object loss."""
        mix_after: NonNegativeInt = 15
        """The number of epochs before the late phase, which mixes images and stops training the backbone.

        If you do not set it, it keeps the same fraction of the epochs as in the preset.
        """
        mix_temperature: PositiveFloat = 0.1
        """The temperature that divides the cosine similarities in the loss on the mixed images."""

    needs = Needs(inputs=("pooled", *STAGES), rare_partner=True)
    version = 2
    config: Config
    seen_row: Tensor

    @classmethod
    def settings_for(cls, config: Config, sizes: Sizes) -> dict[str, Any]:
        return {"mix_after": config.mix_after * sizes.epochs // sizes.preset_epochs}

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.words = Words(task)
        width = self.words.width
        channels = {stage: task.input_shapes[stage][0] for stage in STAGES}
        self.obj_expert = nn.Linear(task.feature_dim, width)
        self.attention = nn.ModuleDict(
            {stage: ObjectGuidedAttention(channels[stage], width, config.gate_momentum) for stage in STAGES}
        )
        self.attr_expert = nn.Linear(sum(channels.values()), width)
        self.pair_embedder = nn.Sequential(
            nn.Dropout(config.dropout), nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.composer = Composer(width)
        self.register_buffer("seen_row", pair_table(task, task.seen, torch.arange(len(task.seen)), 0), persistent=False)
        self.late = False

    def start_epoch(self, epoch: int) -> None:
        self.late = self.stops_backbone = epoch >= self.config.mix_after

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        g = self.composer(*self.words(self.seen))
        if not self.late:
            return self.classify(self.experts(batch.x), batch, g)
        partner = batch.same_obj
        share = LATE_SHARE / 2
        assert partner is not None
        # Images and partners pass as one batch, so that BatchNorm has the statistics of both.
        both = self.experts({name: torch.cat([batch.x[name], partner.x[name]]) for name in batch.x})
        u, partner_u = zip(*(each.chunk(2) for each in both), strict=True)
        losses = self.classify(u, batch, g)
        partner_losses = self.classify(partner_u, partner, g)
        losses = {name: (1 - share) * loss + share * partner_losses[name] for name, loss in losses.items()}

        own = batch.uniform("mix").float()  # lambda, the weight of the image in the mix with its partner
        v = own * u[0] + (1 - own) * partner_u[0]
        e_a, partner_e_a = (self.words.attrs.index_select(0, attr) for attr in (batch.attr, partner.attr))
        e_o = self.words.objs.index_select(0, batch.obj)
        target = self.composer(own * e_a + (1 - own) * partner_e_a, e_o, virtual=True)
        logits = torch.cat([F.cosine_similarity(v, target)[:, None], cosines(v, g)], dim=1)
        mix = F.cross_entropy(logits / self.config.mix_temperature, torch.zeros_like(batch.attr))
        return {**losses, "mix": LATE_SHARE * mix}

    def experts(self, x: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the images' pair, attribute and object embeddings: u_c, u_a and u_o."""
        u_o = self.obj_expert(x["pooled"])
        u_a = self.attr_expert(torch.cat([self.attention[stage](x[stage], u_o) for stage in STAGES], dim=1))
        return self.pair_embedder(torch.cat([u_o, u_a], dim=1)), u_a, u_o

    def classify(self, experts: Sequence[Tensor], images: Batch | Partner, g: Tensor) -> dict[str, Tensor]:
        """Returns the weighted pair, attribute and object losses. `g` holds the embeddings of the seen pairs."""
        config = self.config
        u_c, u_a, u_o = experts

        def loss(u: Tensor, classes: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(cosines(u, classes) / config.temperature, labels)

        return {
            "pair": loss(u_c, g, self.seen_row[images.attr, images.obj]),
            "attr": config.attr_weight * loss(u_a, self.words.attrs, images.attr),
            "obj": config.obj_weight * loss(u_o, self.words.objs, images.obj),
        }

    # An embedding is three concatenated unit vectors, so that one dot product adds the three cosine similarities.
    def embed_images(self, x: dict[str, Tensor]) -> Tensor:
        return F.normalize(torch.stack(self.experts(x), dim=1), dim=2).flatten(1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        e_a, e_o = self.words(pairs)
        return F.normalize(torch.stack([self.composer(e_a, e_o), e_a, e_o], dim=1), dim=2).flatten(1)

    def param_groups(self, lr: float) -> list[dict[str, Any]]:
        return lr_groups(self, lr, {self.words: self.config.word_lr})
