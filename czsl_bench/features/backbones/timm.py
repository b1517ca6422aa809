"""Loads any of timm's pretrained models as a backbone."""

import json
import math
import re
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from czsl_bench.errors import UserError, suggestion
from czsl_bench.features.backbones.base import Backbone, patch_grid, quarters
from czsl_bench.features.backbones.hub import cached_file, saved_folder
from czsl_bench.features.crops import Framing
from czsl_bench.features.inputs import STAGES
from czsl_bench.files import digest

_FRAMING = "crop_mode", "crop_pct", "interpolation"
_AS_SAFETENSORS = {  # timm prefers these files
    "pytorch_model.bin": "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}
_AS_IN_TORCHVISION = r"resnet\d+|resnext\d+_\d+x\d+d|wide_resnet\d+_2"


class TimmBackbone(Backbone):
    """A timm model as a backbone."""

    network: Any

    def __init__(self, network: Any, custom_config: dict[str, Any] | None = None) -> None:
        """`custom_config` is for a saved model that timm does not know by name. It becomes part of the digest."""
        super().__init__(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
        self.custom_config = custom_config
        architecture, tag = (network.pretrained_cfg.get(key) or "" for key in ("architecture", "tag"))
        self.is_vision_language = bool(re.search("_(clip|siglip)", architecture)) and "_ft_" not in tag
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

    def digest(self) -> str:
        return digest(super().digest(), self.custom_config) if self.custom_config else super().digest()

    def config_digest(self) -> str:
        """Hashes the architecture's name, because two architectures can have the same weights.

        A plain ResNet gets an empty digest, because it is the same network as torchvision's.
        """
        architecture = self.network.pretrained_cfg.get("architecture") or ""
        return "" if re.fullmatch(_AS_IN_TORCHVISION, architecture) else digest(architecture)

    def recompute_blocks(self) -> None:
        try:
            self.network.set_grad_checkpointing()
        except (AssertionError, AttributeError):  # timm raises these if a model does not support it
            raise UserError("This timm model has no gradient checkpointing. Turn that setting off.") from None


def load_timm(name: str) -> Backbone:
    """Returns a pretrained timm model, given its name or the folder that it was saved to."""
    import timm

    source = timm_source(name)
    config = _pretrained_config(name)
    is_folder = source != name
    options = {} if is_folder else _cached_weights(config)
    try:
        network = timm.create_model(source, pretrained=True, num_classes=0, **options)
    except Exception as error:  # a failed download and a damaged file raise many types
        if is_folder:
            fix = "Save the model into that folder with timm.models.save_for_hf."
        else:
            fix = (
                f"Check the name. Without a network, run `hf download {config.hf_hub_id or f'timm/{name}'}` elsewhere "
                "and copy the Hugging Face cache here, or give a folder."
            )
        raise UserError(f"Cannot get the weights of timm:{name} ({str(error).splitlines()[0]}). {fix}") from None
    return TimmBackbone(network, _custom_config(name) if is_folder else None)


def _custom_config(folder: str) -> dict[str, Any] | None:
    """Returns what a saved config.json says about the model, or None if timm's own entry says the same."""
    import timm

    saved = json.loads(Path(folder, "config.json").read_bytes())
    name = f"{saved['architecture']}.{saved['pretrained_cfg'].get('tag')}"
    framing = _framing(_pretrained_config(folder))
    arguments = saved.get("model_args")
    if name in timm.list_pretrained() and framing == _framing(timm.get_pretrained_cfg(name)) and not arguments:
        return None
    return {"architecture": saved["architecture"], "framing": framing, "arguments": arguments}


def _framing(config: Any) -> list[Any]:
    return [getattr(config, key) for key in _FRAMING]


def timm_source(name: str) -> str:
    """Returns what `timm.create_model` takes for one of timm's names, or for the folder of a saved model."""
    import timm

    if timm.is_model(name):
        return name
    if folder := saved_folder("timm", name):
        return f"local-dir:{folder}"
    raise UserError(
        f"timm has no model '{name}', and there is no such folder. {suggestion(name, timm.list_pretrained())}"
    )


def _pretrained_config(name: str) -> Any:
    import timm

    if timm_source(name) == name:
        try:
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:  # it has no such tag
            raise UserError(f"timm has no weights '{name}'. {suggestion(name, timm.list_pretrained())}") from None
    try:
        saved = json.loads(Path(name, "config.json").read_bytes())
        architecture, values = saved["architecture"], saved["pretrained_cfg"]
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{name} does not hold a model that timm saved. If transformers saved it, give hf:{name}."
        ) from None
    tagged = f"timm:{architecture}.{values.get('tag')}"
    if (twin := with_quick_gelu_if_needed(tagged)) != tagged:
        needed = twin.removeprefix("timm:").partition(".")[0]
        raise UserError(f'The weights in {name} need QuickGELU. In its config.json, set "architecture" to "{needed}".')
    return timm.models.PretrainedCfg(**{key: values[key] for key in _FRAMING if key in values})


def _cached_weights(config: Any) -> dict[str, Any]:
    """Returns the options that make timm read a cached file, which it would first compare with the Hub's."""
    if not config.hf_hub_id:
        return {}
    file = config.hf_hub_filename or "pytorch_model.bin"
    for candidate in (_AS_SAFETENSORS.get(file, file.removesuffix(".bin") + ".safetensors"), file):
        if path := cached_file(config.hf_hub_id, candidate):
            # The Hub holds most models in timm's own format, whatever format their first address had.
            return {"pretrained_cfg_overlay": {"file": str(path), "custom_load": config.custom_load == "hf"}}
    return {}


def timm_framing(name: str, size: int) -> Framing:
    """Returns the framing of the model's own evaluation transform, scaled to `size`."""
    config = _pretrained_config(name)
    if config.crop_mode == "border":
        raise UserError(f"timm:{name} pads its images, which is not supported. Set protocol.resize to 'imagenet'.")
    resample = Image.Resampling[config.interpolation.upper()]
    return Framing(size, max(math.floor(size / config.crop_pct), size), resample, squash=config.crop_mode == "squash")


def with_quick_gelu_if_needed(backbone: str) -> str:
    """Returns the name of a backbone's QuickGELU version if its weights need that, and otherwise the same name.

    timm builds some CLIP weights, including OpenAI's, with GELU, although they were trained with QuickGELU.
    """
    family, _, name = backbone.partition(":")
    if family != "timm" or "_clip_" not in name:
        return backbone
    import timm

    tagged = name if "." in name or not timm.is_model(name) else f"{name}.{timm.get_pretrained_cfg(name).tag}"
    twin = tagged.replace("_clip_", "_clip_quickgelu_")
    return f"timm:{twin}" if twin in timm.list_pretrained() else backbone
