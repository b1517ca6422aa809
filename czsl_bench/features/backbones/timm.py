"""Any of timm's pretrained models."""

import math
import re
from typing import Any

from PIL import Image
from torch import Tensor

from czsl_bench.errors import UserError, suggestion
from czsl_bench.features.backbones.base import Backbone, patch_grid, quarters
from czsl_bench.features.inputs import STAGES
from czsl_bench.features.views import Framing


class TimmBackbone(Backbone):
    network: Any

    def __init__(self, network: Any) -> None:
        super().__init__(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
        made_as, tag = (network.pretrained_cfg.get(key) or "" for key in ("architecture", "tag"))
        self.is_vision_language = bool(re.search("_(clip|siglip)", made_as)) and "_ft_" not in tag
        levels = getattr(network, "feature_info", [])
        self.has_stages = hasattr(network, "forward_intermediates") and len(levels) >= 4
        self.stage_options: dict[str, Any] = {"indices": 4}
        if self.has_stages and len({level["reduction"] for level in levels}) == 1:  # a plain transformer
            self.stage_options = {"indices": [blocks - 1 for blocks in quarters(len(levels))], "norm": True}

    def extract(self, images: Tensor, stages: bool = False) -> dict[str, Tensor]:
        features = {}
        if stages:
            last, outputs = self.network.forward_intermediates(images, **self.stage_options)
            features = {name: stage.permute(0, 2, 3, 1) for name, stage in zip(STAGES, outputs, strict=True)}
        else:
            last = self.network.forward_features(images)
        features["pooled"] = self.network.forward_head(last, pre_logits=True)
        if last.dim() == 3:
            return {
                **features,
                "tokens": last,
                "maps": patch_grid(last[:, getattr(self.network, "num_prefix_tokens", 0) :]),
            }
        channels_last = getattr(self.network, "output_fmt", "NCHW") == "NHWC"
        return {**features, "maps": last if channels_last else last.permute(0, 2, 3, 1)}

    def recompute_blocks(self) -> None:
        try:
            self.network.set_grad_checkpointing()
        except (AssertionError, AttributeError):  # how timm's models say that they have none
            raise UserError("This timm model has no gradient checkpointing. Turn that setting off.") from None


def load_timm(name: str) -> Backbone:
    import timm

    if not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'. {suggestion(name, timm.list_pretrained())}")
    try:
        network = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # as above
        raise UserError(
            f"Cannot get the weights of timm:{name} ({str(error).splitlines()[0]}). Check the name. Without a "
            f"network, run `hf download timm/{name}` elsewhere and copy the Hugging Face cache here."
        ) from None
    return TimmBackbone(network)


def timm_framing(name: str, size: int) -> Framing:
    import timm

    config = timm.get_pretrained_cfg(name)
    if config.crop_mode == "border":
        raise UserError(f"timm:{name} pads its images, which is not offered. Set protocol.resize to 'imagenet'.")
    resample = Image.Resampling[config.interpolation.upper()]
    return Framing(size, max(math.floor(size / config.crop_pct), size), resample, squash=config.crop_mode == "squash")


def as_it_was_trained(backbone: str) -> str:
    """timm builds some CLIP weights, OpenAI's among them, with GELU. They need QuickGELU, which has another name."""
    family, _, name = backbone.partition(":")
    if family != "timm" or "_clip_" not in name:
        return backbone
    import timm

    tagged = name if "." in name or not timm.is_model(name) else f"{name}.{timm.get_pretrained_cfg(name).tag}"
    twin = tagged.replace("_clip_", "_clip_quickgelu_")
    return f"timm:{twin}" if twin in timm.list_pretrained() else backbone
