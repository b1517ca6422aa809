"""torchvision's ResNets, with the ImageNet weights that the papers used."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout

import torch
from torch import Tensor, nn

from czsl_bench.errors import UserError, suggestion
from czsl_bench.features.backbones.base import Backbone, convolutional_features


class ResNetBackbone(Backbone):
    """One of torchvision's ResNets, without its pooling layer and classifier."""

    network: nn.Sequential  # the stem, then the four stages

    def extract(self, images: Tensor, stages: bool = False) -> dict[str, Tensor]:
        outputs = [self.network[:-3](images)]
        for stage in list(self.network)[-3:]:
            outputs.append(stage(outputs[-1]))
        return convolutional_features(outputs)

    def blocks(self) -> Iterable[nn.Module]:
        return [block for stage in list(self.network)[-4:] for block in stage.children()]


def resnet_backbone(resnet: nn.Module, mean: Sequence[float], std: Sequence[float]) -> Backbone:
    """Wraps a complete torchvision ResNet as a backbone."""
    return ResNetBackbone(nn.Sequential(*list(resnet.children())[:-2]), mean, std)


def load_torchvision(name: str) -> Backbone:
    """Returns a ResNet with the IMAGENET1K_V1 weights, which are downloaded if necessary."""
    from torchvision import models

    resnets = models.list_models(models, include=["resnet*", "resnext*", "wide_resnet*"])
    if name not in resnets:
        raise UserError(
            f"'torchvision:{name}' is not one of torchvision's ResNets. {suggestion(name, resnets)} "
            "For other families, use 'timm:NAME'."
        )
    weights = models.get_model_weights(name)["IMAGENET1K_V1"]
    try:
        with redirect_stdout(sys.stderr):  # torch announces a download on standard output
            state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except Exception as error:  # a failed download and a damaged file raise many types
        raise UserError(
            f"Cannot get the weights of torchvision:{name} ({error}). Download {weights.url} into "
            f"{torch.hub.get_dir()}/checkpoints, or set protocol.backbone to timm:{name}.tv_in1k, "
            "which is timm's copy of them."
        ) from None
    network = models.get_model(name)
    network.load_state_dict(state)
    transform = weights.transforms()
    return resnet_backbone(network, transform.mean, transform.std)
