"""Troika: Huang et al., "Multi-Path Cross-Modal Traction for Compositional Zero-Shot Learning", CVPR 2024.

Pairs, attributes and objects each have their own branch of CSP's prompts. Adapters change the image tower, and
cross-attention ("traction") moves every prompt towards the tokens of the current image.
"""

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from czsl_bench.api import Batch, Needs, Task
from czsl_bench.layers import FeedForward, head_count
from czsl_methods.csp import CSP


class Adapter(nn.Module):
    """A bottleneck adapter, whose output is zero at the start of training."""

    def __init__(self, width: int, bottleneck: int, dropout: float) -> None:
        super().__init__()
        self.down = nn.Linear(width, bottleneck)
        self.up = nn.Linear(bottleneck, width)
        self.dropout = nn.Dropout(dropout)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, stream: Tensor) -> Tensor:
        return 0.1 * self.up(self.dropout(self.down(stream).relu()))


class TractionLayer(nn.Module):
    """A cross-attention layer in which prompts attend to an image's tokens, followed by an MLP."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.out = nn.Linear(width, width)
        self.mlp = FeedForward(width, dropout)
        self.heads = head_count(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, prompts: Tensor, queries: Tensor, memory: Tensor) -> Tensor:
        """Returns the updated prompts. `prompts` and `queries` are [B, P, d], or [1, P, d] if all images share them."""
        query, key, value = (
            x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (queries, self.key(memory), self.value(memory))
        )
        attended = F.scaled_dot_product_attention(query.expand(len(memory), -1, -1, -1), key, value)
        prompts = prompts + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return prompts + self.dropout(self.mlp(prompts))


class Troika(CSP):
    """Troika: has separate branches for pairs, attributes and objects, and adapts each prompt to the image."""

    class Config(CSP.Config):
        """The hyperparameters of Troika."""

        adapter_width: PositiveInt = 64
        """The hidden width of the adapters in the image tower."""
        adapter_dropout: float = Field(0.1, ge=0, lt=1)
        """The dropout probability in the adapters."""
        head_dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability in the attribute head and the object head."""
        traction_layers: PositiveInt = 3
        """The number of cross-attention layers that move the prompts towards the image."""
        traction_dropout: float = Field(0.1, ge=0, lt=1)
        """The dropout probability in the traction layers."""
        primitive_weight: NonNegativeFloat = 1.0
        """The weight of the attribute loss, and of the object loss."""
        eval_mode_after_first_epoch: bool = False
        """If true, training runs in eval mode from the second epoch, as by accident in the released code.

        There is then no dropout, and BatchNorm uses fixed statistics.
        """

    needs = Needs(image_tower=True, text_tower=True)
    config: Config

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        width = task.feature_dim
        tower = self.image_tower
        self.dropped_score = -self.text.logit_scale - 1
        self.prefixes = nn.Parameter(self.prefix.repeat(3, 1, 1))  # for pairs, attributes and objects
        self.adapters = nn.ModuleList(
            Adapter(tower.width, config.adapter_width, config.adapter_dropout) for _ in range(2 * tower.depth)
        )
        self.attr_head, self.obj_head = (
            nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(config.head_dropout))
            for _ in range(2)
        )
        self.memory_norm = nn.LayerNorm(width)
        self.traction = nn.ModuleList(
            TractionLayer(width, config.traction_dropout) for _ in range(config.traction_layers)
        )
        self.gate = nn.Parameter(torch.full((width,), 0.1))
        self.counts = [len(task.attrs), len(task.objs)]

    def start_epoch(self, epoch: int) -> None:
        if epoch and self.config.eval_mode_after_first_epoch:
            self.eval()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        parts = self.attrs_and_objs(*self.prompt_parts()[1:])  # called once, so all branches get one dropout mask
        prompts = torch.cat([self.pair_prompts(parts, self.seen), self.primitive_prompts(parts)])
        image, memory = self.image_tokens(batch.x)
        features = [image, self.attr_head(image), self.obj_head(image)]
        pair, attr, obj = self.logits(features, memory, prompts, [len(self.seen), *self.counts])
        return {
            "pair": F.cross_entropy(pair, batch.pair),
            "attr": self.config.primitive_weight * F.cross_entropy(attr, batch.attr),
            "obj": self.config.primitive_weight * F.cross_entropy(obj, batch.obj),
        }

    def image_tokens(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the images' [B, d] features, and the [B, N, d] memory of tokens that traction attends to."""
        tower = self.image_tower
        states = tower.run(tower.embed(pixels), adapt=self.adapt)
        tokens = tower.project(states)
        if not tower.class_tokens:
            tokens = torch.cat([tower.pool(states)[:, None], tokens], dim=1)
        return tokens[:, 0], self.memory_norm(tokens)

    def adapt(self, block: int, sublayer: int, stream: Tensor, _: Tensor) -> Tensor:
        """The image tower's adapter, which reads the residual stream."""
        return self.adapters[2 * block + sublayer](stream)

    def pair_prompts(self, parts: list[tuple[Tensor, Tensor]], pairs: Tensor) -> Tensor:
        """Returns the normalised text features of [P, 2] pairs."""
        return F.normalize(self.text_tower(self.prompts(self.prefixes[0], parts, pairs)), dim=1)

    def primitive_prompts(self, parts: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Returns the normalised text features of all attributes, followed by those of all objects."""
        encoded = [self.text_tower(self.prompts(self.prefixes[1 + kind], [part])) for kind, part in enumerate(parts)]
        return F.normalize(torch.cat(encoded), dim=1)

    def moved(self, prompts: Tensor, queries: Tensor, memory: Tensor) -> Tensor:
        """Returns the [B, P, d] prompts after traction. `queries` are the queries of the first traction layer."""
        pulled = prompts[None]
        for index, layer in enumerate(self.traction):
            pulled = layer(pulled, layer.get_submodule("query")(pulled) if index else queries[None], memory)
        return torch.addcmul(prompts, self.gate, pulled)

    def logits(self, features: list[Tensor], memory: Tensor, prompts: Tensor, counts: list[int]) -> list[Tensor]:
        """Returns each branch's logits: the scaled cosines of its [B, d] feature and its prompts after traction.

        `prompts` holds the prompts of all branches, and `counts` says how many belong to each.
        """
        queries = self.traction[0].get_submodule("query")(prompts)
        directions = F.normalize(torch.stack(features, dim=1), dim=2)

        def cosines(directions: Tensor, memory: Tensor) -> Tensor:
            moved = self.moved(prompts, queries, memory)
            products = [own @ directions[:, kind, :, None] for kind, own in enumerate(moved.split(counts, dim=1))]
            return torch.cat(products, dim=1)[..., 0] / moved.norm(dim=2)

        images = max(2 * self.text_tower.tokens_at_once // len(prompts), 1)
        recompute = self.image_tower.checkpointing and torch.is_grad_enabled()
        blocks = [
            checkpoint(cosines, *chunk, use_reentrant=False) if recompute else cosines(*chunk)
            for chunk in zip(directions.split(images), memory.split(images), strict=True)
        ]
        return list((self.text.logit_scale * torch.cat(blocks)).split(counts, dim=1))

    def start_scoring(self) -> None:
        self.primitives = self.primitive_prompts(self.attrs_and_objs(*self.prompt_parts()[1:]))

    def embed_images(self, x: Tensor) -> tuple[Tensor, ...]:
        image, memory = self.image_tokens(x)
        attr, obj = self.logits([self.attr_head(image), self.obj_head(image)], memory, self.primitives, self.counts)
        return image, memory, attr.softmax(1), obj.softmax(1)

    def embed_pairs(self, pairs: Tensor) -> tuple[Tensor, ...]:
        return self.pair_prompts(self.attrs_and_objs(*self.prompt_parts()[1:]), pairs), *pairs.unbind(1)

    def score(self, images: tuple[Tensor, ...], pairs: tuple[Tensor, ...]) -> Tensor:
        image, memory, p_attr, p_obj = images
        prompts, attr, obj = pairs
        (logits,) = self.logits([image], memory, prompts, [len(prompts)])
        return logits + p_attr[:, attr] * p_obj[:, obj]
