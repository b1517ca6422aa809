"""A backbone's image side, as a method owns it."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from czsl_bench.api import Adapt, ImageTower
from czsl_bench.errors import UserError, suggestion
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.backbones.blocks import recomputed, run_block
from czsl_bench.features.inputs import FEATURES, channels_first


class BackboneTower(ImageTower):
    """Of any backbone."""

    def __init__(self, backbone: Backbone, checkpointing: bool) -> None:
        super().__init__()
        self.backbone, self.checkpointing = backbone, checkpointing
        if checkpointing:
            backbone.recompute_blocks()

    @property
    def network(self) -> Any:
        return self.backbone.network

    def forward(self, pixels: Tensor, kinds: Collection[str] = ("pooled",)) -> dict[str, Tensor]:
        for kind in kinds:
            if kind not in FEATURES:
                raise UserError(f"An image tower gives no '{kind}'. {suggestion(kind, FEATURES)}")
        with self._precision():
            features = self.backbone.features(pixels, kinds)
        return {kind: self._widened(channels_first(kind, x)) for kind, x in features.items()}

    def _precision(self) -> AbstractContextManager[Any]:
        """protocol.backbone_precision can lower it. Otherwise it is the step's own."""
        in_bfloat16 = self.backbone.in_bfloat16
        return torch.autocast(self.backbone.mean.device.type, torch.bfloat16) if in_bfloat16 else nullcontext()

    def _widened(self, x: Tensor) -> Tensor:
        return x.to(self.backbone.mean.dtype)


class TransformerTower(BackboneTower):
    """Of CLIP or SigLIP."""

    def __init__(self, backbone: Any, checkpointing: bool) -> None:
        super().__init__(backbone, checkpointing)
        self.width, self.depth = self.network.config.hidden_size, len(self.network.encoder.layers)
        self.class_tokens = backbone.class_tokens
        self.activation = self.network.encoder.layers[0].mlp.activation_fn

    @property
    def projection(self) -> Any:
        return self.backbone.projection

    def embed(self, pixels: Tensor) -> Tensor:
        with self._precision():
            states = self.network.embeddings(self.backbone.normalized(pixels), interpolate_pos_encoding=True)
            return self._widened(self.network.pre_layrnorm(states) if self.class_tokens else states)

    def run(self, states: Tensor, blocks: Iterable[int] | None = None, adapt: Adapt | None = None) -> Tensor:
        for index in range(self.depth) if blocks is None else blocks:
            arguments = (index, states, adapt)
            states = recomputed(self._block, *arguments) if self.checkpointing else self._block(*arguments)
        return states

    def _block(self, index: int, states: Tensor, adapt: Adapt | None) -> Tensor:
        with self._precision():
            return run_block(self.network.encoder.layers[index], index, states, adapt)[0]

    def pool(self, states: Tensor) -> Tensor:
        if self.class_tokens:
            return self.project(states[:, 0])
        with self._precision():
            return self._widened(self.network.head(self.network.post_layernorm(states)))

    def project(self, states: Tensor) -> Tensor:
        with self._precision():
            return self._widened(self.projection(self.network.post_layernorm(states)))


def require_frozen_start(tower: ImageTower) -> None:
    """A bank stands in for the tower up to its `first_block`, so nothing there could train."""
    banked = ("embeddings.", "pre_layrnorm.", *(f"encoder.layers.{index}." for index in range(tower.first_block)))
    for name, parameter in tower.network.named_parameters():
        if parameter.requires_grad and name.startswith(banked):
            raise UserError(
                f"The method trains {name}, which lies before its last blocks. Raise Needs.last_blocks, or set "
                "train.bank_blocks to false."
            )
