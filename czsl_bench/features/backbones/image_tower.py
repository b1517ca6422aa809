"""Implements `api.ImageTower`, the image encoder that a method can run and train itself."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from czsl_bench.api import Adapt, ImageTower
from czsl_bench.errors import UserError, suggestion
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.backbones.transformer_block import recomputed, run_block
from czsl_bench.features.inputs import FEATURES, channels_first


class BackboneTower(ImageTower):
    """The image tower of any backbone."""

    def __init__(self, backbone: Backbone, checkpointing: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.checkpointing = checkpointing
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
        """Returns a bfloat16 autocast if protocol.backbone_precision asks for it.

        Otherwise the step's precision applies.
        """
        in_bfloat16 = self.backbone.in_bfloat16
        return torch.autocast(self.backbone.mean.device.type, torch.bfloat16) if in_bfloat16 else nullcontext()

    def _widened(self, x: Tensor) -> Tensor:
        return x.to(self.backbone.mean.dtype)


class TransformerTower(BackboneTower):
    """The image tower of CLIP or SigLIP, which can also be run block by block."""

    def __init__(self, backbone: Any, checkpointing: bool) -> None:
        super().__init__(backbone, checkpointing)
        self.width = self.network.config.hidden_size
        self.depth = len(self.network.encoder.layers)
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
    """Raises UserError if a parameter before `first_block` is trainable. The bank replaces those layers."""
    banked = ("embeddings.", "pre_layrnorm.", *(f"encoder.layers.{index}." for index in range(tower.first_block)))
    for name, parameter in tower.network.named_parameters():
        if parameter.requires_grad and name.startswith(banked):
            raise UserError(
                f"The method trains {name}, which lies before its last blocks. Raise Needs.last_blocks, or set "
                "train.bank_blocks to false."
            )
