"""Image backbones behind one interface: 8-bit pixels in, a pooled vector and a map out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from czsl_bench import draws
from czsl_bench.api import TextEncoder
from czsl_bench.errors import UserError, suggestion
from czsl_bench.files import digest


class Features(NamedTuple):
    pooled: Tensor  # [B, C]
    maps: Tensor  # [B, H, W, C]: channels last, so that a 1 x 1 convolution is one matrix product


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor
    has_text = False

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.in_bfloat16 = False
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, pixels: Tensor) -> Features:
        """`pixels` is uint8 [B, H, W, 3]."""
        images = ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.in_bfloat16):
            pooled, maps = self.extract(images)
        return Features(pooled.float(), maps.float())

    def extract(self, images: Tensor) -> Features:
        maps = self.network(images).permute(0, 2, 3, 1)
        return Features(maps.mean((1, 2)), maps)

    def digest(self) -> str:
        return weights_digest(self)


def weights_digest(module: nn.Module, *more: str) -> str:
    weights = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
    return digest(*(tensor.cpu().contiguous().numpy().data for tensor in weights), *more)


class TimmBackbone(Backbone):
    def extract(self, images: Tensor) -> Features:
        maps = self.network.forward_features(images)  # type: ignore[operator]
        pooled = self.network.forward_head(maps, pre_logits=True)  # type: ignore[operator]
        if maps.dim() == 3:
            maps = patch_grid(maps[:, getattr(self.network, "num_prefix_tokens", 0) :])
        elif getattr(self.network, "output_fmt", "NCHW") != "NHWC":
            maps = maps.permute(0, 2, 3, 1)
        return Features(pooled, maps)


def patch_grid(tokens: Tensor) -> Tensor:
    side = round(tokens.shape[1] ** 0.5)
    return tokens.unflatten(1, (side, side))


def load_backbone(name: str, precision: str = "fp32") -> Backbone:
    """A frozen backbone, in evaluation mode."""
    family, _, model = name.partition(":")
    with torch.random.fork_rng(devices=[]):
        backbone = {"hf": _hf, "tiny": _tiny, "timm": _timm, "torchvision": _torchvision}[family](model)
    backbone.in_bfloat16 = precision == "bf16"
    backbone.to(memory_format=torch.channels_last)
    return backbone.requires_grad_(False).eval()


def load_text_encoder(name: str, device: torch.device) -> TextEncoder:
    """The text side of a backbone whose `has_text` is true."""
    from czsl_bench.data.hf import HfTextEncoder

    with torch.random.fork_rng(devices=[]):
        return HfTextEncoder(name.removeprefix("hf:"), device)


def _hf(name: str) -> Backbone:
    from czsl_bench.data.hf import HfBackbone

    return HfBackbone(name)


def _torchvision(name: str) -> Backbone:
    from torchvision import models

    resnets = models.list_models(models, include=["resnet*", "resnext*", "wide_resnet*"])
    if name not in resnets:
        raise UserError(
            f"'torchvision:{name}' is not one of torchvision's ResNets. {suggestion(name, resnets)} "
            "Other families are there as 'timm:NAME'."
        )
    weights = models.get_model_weights(name)["IMAGENET1K_V1"]
    try:
        state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except Exception as error:  # a failed download and a damaged file raise many types
        raise UserError(
            f"Cannot get the weights of torchvision:{name} ({error}). Download {weights.url} into "
            f"{torch.hub.get_dir()}/checkpoints, or choose another protocol.backbone, such as timm:resnet18.a1_in1k."
        ) from None
    network = models.get_model(name)
    network.load_state_dict(state)
    transform = weights.transforms()
    return Backbone(nn.Sequential(*list(network.children())[:-2]), transform.mean, transform.std)


def _timm(name: str) -> Backbone:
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
    return TimmBackbone(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])


class _Tiny(nn.Module):
    """Fixed random filters: a deep branch for brightness patterns beside a shallow one for colour."""

    def __init__(self) -> None:
        super().__init__()
        self.form = nn.Sequential(
            *(nn.Conv2d(1, 16, 5, 2, 2, bias=False), nn.ReLU()),
            *(nn.Conv2d(16, 48, 3, 2, 1, bias=False), nn.ReLU(), nn.AvgPool2d(4, ceil_mode=True)),
        )
        self.colour = nn.Sequential(nn.Conv2d(3, 16, 1, bias=False), nn.ReLU(), nn.AvgPool2d(16, ceil_mode=True))
        for name, weight in self.named_parameters():
            # Keyed draws, unlike torch's generator, give the same weights in every version of it.
            values = draws.uniform(torch.tensor(draws.key_of("tiny", name)), weight.numel()).view(len(weight), -1)
            values = (values - values.mean(1, keepdim=True)) * (48 / values.shape[1]) ** 0.5
            weight.data = ((values * 1024).round() / 1024).float().view_as(weight)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self.form(images.amax(1, keepdim=True)), self.colour(images)], dim=1)


def _tiny(_: str) -> Backbone:
    return Backbone(_Tiny(), (0.5,) * 3, (0.25,) * 3)
