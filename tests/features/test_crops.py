"""Keyed draws, and the protocol's two transforms."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms

from czsl_bench import draws
from czsl_bench.data.images import Image
from czsl_bench.features import crops
from support import NOISE


def test_draws_are_splitmix64():
    assert int(draws.uniform(torch.tensor(0), 1) * 2**53) == 0xE220A8397B1DCDAF >> 11  # its first output for seed 0


@pytest.mark.parametrize("size", [(131, 90), (30, 200), (400, 8)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image = Image.new("RGB", size)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(800)])
    left, top, right, bottom = np.array(
        [crops.crop_box(*size, chance) for chance in crops.crop_draws(torch.arange(800))]
    ).T
    for ours, column in zip((top, left, bottom - top, right - left), theirs.T, strict=True):
        assert stats.ks_2samp(ours, column, method="asymp").pvalue > 0.001


def test_views_have_torchvisions_pixels():
    assert (
        crops.centre_view(NOISE, crops.Framing.imagenet(224))
        == transforms.CenterCrop(224)(transforms.Resize(256)(NOISE))
    ).all()
    for chance in crops.crop_draws(torch.arange(6)):
        left, top, right, bottom = crops.crop_box(*NOISE.size, chance)
        theirs = np.asarray(transforms.functional.resized_crop(NOISE, top, left, bottom - top, right - left, [32, 32]))
        assert (crops.training_view(NOISE, 32, chance) == (theirs[:, ::-1] if chance[2] < 0.5 else theirs)).all()
