"""A backbone of fixed random filters, which needs no download."""

import torch
from torch import Tensor, nn

from czsl_bench import draws
from czsl_bench.features.backbones.base import Backbone, convolutional_features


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
            # Keyed draws, unlike torch's generator, give the same weights in every version of torch.
            values = draws.uniform(torch.tensor(draws.key_of("tiny", name)), weight.numel()).view(len(weight), -1)
            values = (values - values.mean(1, keepdim=True)) * (48 / values.shape[1]) ** 0.5
            weight.data = ((values * 1024).round() / 1024).float().view_as(weight)

    def forward(self, images: Tensor) -> list[Tensor]:
        first = self.form[:2](images.amax(1, keepdim=True))
        second = self.form[2:4](first)
        third = self.form[4](second)
        return [first, second, third, torch.cat([third, self.colour(images)], dim=1)]


class TinyBackbone(Backbone):
    """The backbone `tiny`, for examples and tests."""

    def extract(self, images: Tensor, stages: bool = False) -> dict[str, Tensor]:
        return convolutional_features(self.network(images))


def load_tiny(_: str) -> Backbone:
    return TinyBackbone(_Tiny(), (0.5,) * 3, (0.25,) * 3)
