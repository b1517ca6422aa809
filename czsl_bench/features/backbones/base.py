"""Image backbones behind one interface: 8-bit pixels in, features out."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.features.backbones.blocks import recomputed
from czsl_bench.features.inputs import BLOCK, STAGES
from czsl_bench.files import digest

_LARGEST_STAGE = 14


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor
    is_vision_language = False  # it is CLIP's or SigLIP's image side, with or without the text side
    has_text = False
    has_stages = True
    depth = 0  # in blocks, if it can be run block by block

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.in_bfloat16 = False
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, pixels: Tensor, kinds: Collection[str] = ("pooled", "maps")) -> dict[str, Tensor]:
        """`pixels` is uint8 [B, H, W, 3]. Maps and stages come as [B, H, W, C]."""
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.in_bfloat16):
            return {kind: x.float() for kind, x in self.features(pixels, kinds).items()}

    def features(self, pixels: Tensor, kinds: Collection[str]) -> dict[str, Tensor]:
        """As `forward`, in the caller's precision."""
        features = self.extract(
            self.normalized(pixels), stages=any(kind.startswith((*STAGES, BLOCK)) for kind in kinds)
        )
        features.setdefault("tokens", features["maps"].flatten(1, 2))
        return {kind: _small(features[kind]) if kind in STAGES else features[kind] for kind in kinds}

    def normalized(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)

    def extract(self, images: Tensor, stages: bool = False) -> dict[str, Tensor]:
        """The pooled feature, the map, the tokens if they are more than the map and, if asked for, the stages."""
        raise NotImplementedError

    def blocks(self) -> Iterable[nn.Module]:
        """The parts whose activations gradient checkpointing makes again."""
        return [self.network]

    def recompute_blocks(self) -> None:
        for block in self.blocks():
            block.forward = partial(recomputed, block.forward)

    def digest(self) -> str:
        return weights_digest(self)

    def config_digest(self) -> str:
        """Returns a digest of all else that affects the output. It is empty if the weights say everything."""
        return ""


def weights_digest(module: nn.Module, *more: str) -> str:
    weights = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
    return digest(*(tensor.cpu().contiguous().numpy().data for tensor in weights), *more)


def patch_grid(tokens: Tensor) -> Tensor:
    side = round(tokens.shape[1] ** 0.5)
    return tokens.unflatten(1, (side, side))


def convolutional_features(stages: Sequence[Tensor]) -> dict[str, Tensor]:
    """From the [B, C, H, W] outputs of four stages, of which the last is the map."""
    named = {name: stage.permute(0, 2, 3, 1) for name, stage in zip(STAGES, stages, strict=True)}
    return {**named, "maps": named["stage4"], "pooled": named["stage4"].mean((1, 2))}


def quarters(depth: int) -> list[int]:
    """How many of a transformer's blocks lie before the end of each stage."""
    return [math.ceil(depth * quarter / 4) for quarter in (1, 2, 3, 4)]


def _small(stage: Tensor) -> Tensor:
    if stage.shape[1] <= _LARGEST_STAGE:
        return stage
    return F.adaptive_avg_pool2d(stage.permute(0, 3, 1, 2), _LARGEST_STAGE).permute(0, 2, 3, 1)
