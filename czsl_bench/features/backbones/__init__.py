"""Loads a backbone by its name. Each family has a module, which imports its library only when it is used."""

from collections.abc import Callable

import torch

from czsl_bench.api import ImageTower
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.backbones.hf import load_hf, load_hf_text, load_model
from czsl_bench.features.backbones.image_tower import BackboneTower, TransformerTower
from czsl_bench.features.backbones.text_tower import HfTextEncoder
from czsl_bench.features.backbones.timm import load_timm
from czsl_bench.features.backbones.tiny import load_tiny
from czsl_bench.features.backbones.torchvision import load_torchvision

_FAMILIES: dict[str, Callable[[str], Backbone]] = {
    "hf": load_hf,
    "timm": load_timm,
    "tiny": load_tiny,
    "torchvision": load_torchvision,
}


def load_backbone(name: str, precision: str = "fp32") -> Backbone:
    """A frozen backbone, in evaluation mode."""
    family, _, model = name.partition(":")
    with torch.random.fork_rng(devices=[]):
        return _frozen(_FAMILIES[family](model), precision)


def _frozen(backbone: Backbone, precision: str) -> Backbone:
    backbone.in_bfloat16 = precision == "bf16"
    backbone.to(memory_format=torch.channels_last)
    return backbone.requires_grad_(False).eval()


def image_tower(backbone: Backbone, checkpointing: bool = False) -> ImageTower:
    return (TransformerTower if backbone.has_text else BackboneTower)(backbone, checkpointing).eval()


def load_text_encoder(name: str, device: torch.device, checkpointing: bool = False) -> HfTextEncoder:
    """The text side of a backbone whose `has_text` is true."""
    with torch.random.fork_rng(devices=[]):
        name = name.removeprefix("hf:")
        return load_hf_text(name, load_model(name), device, checkpointing)


def load_both_sides(
    name: str, precision: str, device: torch.device, checkpointing: bool
) -> tuple[Backbone, HfTextEncoder]:
    """From one copy of the weights."""
    with torch.random.fork_rng(devices=[]):
        model = load_model(name := name.removeprefix("hf:"))
        return _frozen(load_hf(name, model), precision), load_hf_text(name, model, device, checkpointing)
