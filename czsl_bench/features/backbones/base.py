"""The common interface of image backbones, which take 8-bit pixels and return features."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.features.backbones.transformer_block import recomputed
from czsl_bench.features.inputs import BLOCK, STAGES
from czsl_bench.files import digest

_LARGEST_STAGE = 14


class Backbone(nn.Module):
    """An image network with its input normalisation. A subclass implements `extract`."""

    mean: Tensor
    std: Tensor
    is_vision_language = False  # it is CLIP's or SigLIP's image side, with or without the text side
    has_text = False
    has_stages = True
    depth = 0  # the number of blocks, if the network can be run block by block

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.in_bfloat16 = False
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, pixels: Tensor, kinds: Collection[str] = ("pooled", "maps")) -> dict[str, Tensor]:
        """Returns float32 features by kind for uint8 [B, H, W, 3] pixels. Maps and stages are [B, H, W, C]."""
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.in_bfloat16):
            return {kind: x.float() for kind, x in self.features(pixels, kinds).items()}

    def features(self, pixels: Tensor, kinds: Collection[str]) -> dict[str, Tensor]:
        """Returns the same features as `forward`, but in the caller's precision."""
        features = self.extract(
            self.normalized(pixels), stages=any(kind.startswith((*STAGES, BLOCK)) for kind in kinds)
        )
        features.setdefault("tokens", features["maps"].flatten(1, 2))
        return {kind: _downsampled(features[kind]) if kind in STAGES else features[kind] for kind in kinds}

    def normalized(self, pixels: Tensor) -> Tensor:
        """Converts uint8 [B, H, W, 3] pixels to the network's [B, 3, H, W] input."""
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)

    def extract(self, images: Tensor, stages: bool = False) -> dict[str, Tensor]:
        """Returns "pooled" and "maps", "tokens" if they are not just the flattened maps, and the stages if asked."""
        raise NotImplementedError

    def blocks(self) -> Iterable[nn.Module]:
        """Returns the modules whose activations are recomputed under gradient checkpointing."""
        return [self.network]

    def recompute_blocks(self) -> None:
        """Turns on gradient checkpointing."""
        for block in self.blocks():
            block.forward = partial(recomputed, block.forward)

    def digest(self) -> str:
        """Returns a digest of the weights."""
        return weights_digest(self)

    def config_digest(self) -> str:
        """Returns a digest of all else that affects the output. It is empty if the weights alone determine it."""
        return ""


def weights_digest(module: nn.Module, *more: str) -> str:
    """Returns a digest of a module's floating-point state, and of `more`."""
    weights = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
    return digest(*(tensor.cpu().contiguous().numpy().data for tensor in weights), *more)


def patch_grid(tokens: Tensor) -> Tensor:
    """Reshapes [B, side * side, C] patch tokens to [B, side, side, C]."""
    side = round(tokens.shape[1] ** 0.5)
    return tokens.unflatten(1, (side, side))


def convolutional_features(stages: Sequence[Tensor]) -> dict[str, Tensor]:
    """Returns the features by kind, given the [B, C, H, W] outputs of four stages. The last stage is the map."""
    named = {name: stage.permute(0, 2, 3, 1) for name, stage in zip(STAGES, stages, strict=True)}
    return {**named, "maps": named["stage4"], "pooled": named["stage4"].mean((1, 2))}


def quarters(depth: int) -> list[int]:
    """Returns the number of a transformer's blocks up to the end of each of the four stages."""
    return [math.ceil(depth * quarter / 4) for quarter in (1, 2, 3, 4)]


def _downsampled(stage: Tensor) -> Tensor:
    if stage.shape[1] <= _LARGEST_STAGE:
        return stage
    return F.adaptive_avg_pool2d(stage.permute(0, 3, 1, 2), _LARGEST_STAGE).permute(0, 2, 3, 1)
