"""Builds a backbone's architecture with random weights, so that `check` can try a method that uses a tower."""

import zlib
from typing import Any, NamedTuple

import torch

from czsl_bench.features.backbones import hf
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.backbones.text_tower import HfTextEncoder, Tokenizer
from czsl_bench.features.backbones.timm import TimmBackbone, timm_source
from czsl_bench.features.backbones.tiny import load_tiny
from czsl_bench.features.backbones.torchvision import resnet_backbone

_SIDE = 32
_MEAN_AND_STD = (0.5,) * 3, (0.25,) * 3
_WORDS = 1021
_TOKENIZER = Tokenizer(lambda text: [zlib.crc32(word.encode()) % _WORDS for word in text.split()], [], _WORDS, 0)


class StandIn(NamedTuple):
    """A backbone with random weights, its text encoder if it has one, and the image size that it takes."""

    backbone: Backbone
    text: HfTextEncoder | None = None
    image_size: int = _SIDE


def stand_in(name: str, with_text: bool, feature_dim: int) -> StandIn:
    """Returns a stand-in for a backbone. A model from transformers keeps its depth, but is narrower.

    If a text encoder is wanted and the backbone has none, the stand-in is a small CLIP.
    """
    family, _, model = name.partition(":")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = hf.load_config(model) if family == "hf" else None
        if with_text and (config is None or config.model_type not in hf.WITH_TEXT):
            shallow = {"num_hidden_layers": 2}
            config = hf.library("CLIP").CLIPConfig(text_config=dict(shallow), vision_config=dict(shallow))
        made = _narrow(config, feature_dim) if config else _full_size(family, model)
    made.backbone.requires_grad_(False).eval()
    return made


def _narrow(config: Any, feature_dim: int) -> StandIn:
    def sizes(more: int) -> dict[str, int]:
        """Gives CLIP three different widths, so that a method that confuses them fails the check."""
        width = feature_dim + more if config.model_type == "clip" else feature_dim
        return {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}

    vision = {**sizes(16), "image_size": _SIDE, "patch_size": _SIDE // 2}
    if config.model_type in hf.WITH_TEXT:
        config.vision_config.update(vision)
        text = {"vocab_size": _WORDS + 2, "max_position_embeddings": 16, "projection_size": feature_dim}
        config.text_config.update(sizes(8) | text | {"eos_token_id": _TOKENIZER.end})
        config.projection_dim = feature_dim
    else:
        config.update(vision)
    model = hf.library(config.model_type).AutoModel.from_config(config, dtype=torch.float32)
    backbone = hf.HfBackbone(model.requires_grad_(False), *_MEAN_AND_STD)
    if not backbone.has_text:
        return StandIn(backbone)
    model.logit_scale.fill_(3)
    tokenizer = _TOKENIZER._replace(start=[_WORDS + 1] * backbone.class_tokens)
    return StandIn(backbone, HfTextEncoder(model, tokenizer, torch.device("cpu")))


def _full_size(family: str, model: str) -> StandIn:
    if family == "timm":
        import timm

        network: Any = timm.create_model(timm_source(model), pretrained=False, num_classes=0)
        fixed = network.pretrained_cfg.get("fixed_input_size")
        return StandIn(TimmBackbone(network), None, network.pretrained_cfg["input_size"][-1] if fixed else _SIDE)
    if family == "torchvision":
        from torchvision import models

        return StandIn(resnet_backbone(models.get_model(model), *_MEAN_AND_STD))
    return StandIn(load_tiny(model))
