"""Loads a backbone by its name. Each family has a module, which imports its library only when it is used."""

from collections.abc import Callable

import torch

from czsl_bench.api import ImageTower
from czsl_bench.config.settings import Protocol
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.backbones.hf import hf_framing, load_hf, load_hf_text, load_model
from czsl_bench.features.backbones.image_tower import BackboneTower, TransformerTower
from czsl_bench.features.backbones.text_tower import HfTextEncoder
from czsl_bench.features.backbones.timm import load_timm, timm_framing
from czsl_bench.features.backbones.tiny import load_tiny
from czsl_bench.features.backbones.torchvision import load_torchvision
from czsl_bench.features.crops import Framing

_FAMILIES: dict[str, Callable[[str], Backbone]] = {
    "hf": load_hf,
    "timm": load_timm,
    "tiny": load_tiny,
    "torchvision": load_torchvision,
}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_backbone(name: str, precision: str = "fp32", normalize: str = "backbone") -> Backbone:
    """Returns a frozen backbone in evaluation mode."""
    family, _, model = name.partition(":")
    with torch.random.fork_rng(devices=[]):
        return _frozen(_FAMILIES[family](model), precision, normalize)


def backbone_of(protocol: Protocol) -> Backbone:
    """Returns the frozen backbone that a protocol names."""
    return load_backbone(protocol.backbone, protocol.backbone_precision, protocol.normalize)


def own_framing(name: str, size: int) -> Framing:
    """Returns the framing of the backbone's own evaluation transform, scaled to `size`."""
    family, _, model = name.partition(":")
    if family == "hf":
        return hf_framing(model, size)
    if family == "timm":
        return timm_framing(model, size)
    return Framing.imagenet(size)


def _frozen(backbone: Backbone, precision: str, normalize: str) -> Backbone:
    if normalize == "imagenet":
        backbone.mean, backbone.std = 255 * torch.tensor(IMAGENET_MEAN), 255 * torch.tensor(IMAGENET_STD)
    backbone.in_bfloat16 = precision == "bf16"
    backbone.to(memory_format=torch.channels_last)
    return backbone.requires_grad_(False).eval()


def image_tower(backbone: Backbone, checkpointing: bool = False) -> ImageTower:
    """Wraps a backbone as the image tower that a method gets."""
    tower_class = TransformerTower if backbone.has_text else BackboneTower
    return tower_class(backbone, checkpointing).eval()


def load_text_encoder(name: str, device: torch.device, checkpointing: bool = False) -> HfTextEncoder:
    """Returns the text encoder of a backbone whose `has_text` is true."""
    with torch.random.fork_rng(devices=[]):
        name = name.removeprefix("hf:")
        return load_hf_text(name, load_model(name), device, checkpointing)


def load_both_sides(protocol: Protocol, device: torch.device, checkpointing: bool) -> tuple[Backbone, HfTextEncoder]:
    """Returns the image backbone and the text encoder, and loads the weights only once."""
    with torch.random.fork_rng(devices=[]):
        name = protocol.backbone.removeprefix("hf:")
        model = load_model(name)
        backbone = _frozen(load_hf(name, model), protocol.backbone_precision, protocol.normalize)
        return backbone, load_hf_text(name, model, device, checkpointing)
