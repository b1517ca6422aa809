"""Computes the centre view and the random crop. A training view depends only on the image and a key."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from czsl_bench import draws

_TRIES = 10
_AREA = (0.08, 1.0)
_ASPECT = (3 / 4, 4 / 3)
Box = tuple[int, int, int, int]


def view_keys(image_keys: Tensor, views: int) -> Tensor:
    """Returns the [N, views] keys of the images' views. They do not depend on a seed, so all runs can share a bank."""
    return torch.stack([draws.subkeys(image_keys, "view", view) for view in range(views)], dim=1)


def crop_draws(keys: Tensor) -> np.ndarray:
    """Returns the random numbers for each key's view: position, flip, then an area and an aspect ratio for each try."""
    return draws.uniform(keys, 3 + 2 * _TRIES).numpy()


def crop_box(width: int, height: int, random_numbers: Sequence[float]) -> Box:
    """Returns a box with the distribution of torchvision's RandomResizedCrop at its defaults."""
    for area_draw, aspect_draw in zip(random_numbers[3::2], random_numbers[4::2], strict=True):
        area = width * height * (_AREA[0] + (_AREA[1] - _AREA[0]) * area_draw)
        aspect = _ASPECT[0] * (_ASPECT[1] / _ASPECT[0]) ** aspect_draw
        box_width, box_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            left, top = (
                int(random_numbers[0] * (width - box_width + 1)),
                int(random_numbers[1] * (height - box_height + 1)),
            )
            return left, top, left + box_width, top + box_height
    box_width, box_height = min(width, round(height * _ASPECT[1])), min(height, round(width / _ASPECT[0]))
    left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def training_view(image: Image.Image, size: int, random_numbers: np.ndarray) -> np.ndarray:
    """Returns a randomly cropped and flipped view. `random_numbers` is one row of `crop_draws`."""
    box = crop_box(image.width, image.height, random_numbers.tolist())
    view = image.crop(box).resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random_numbers[2] < 0.5 else view)


class Framing(NamedTuple):
    """How an evaluation transform gets from an image to its centre view."""

    size: int
    resized: int  # the short side, before the centre is cut
    resample: Image.Resampling = Image.Resampling.BILINEAR
    squash: bool = False  # both sides become `resized`
    as_transformers: bool = False  # transformers' processors resize with torch, and round half of an odd margin down

    @classmethod
    def imagenet(cls, size: int) -> "Framing":
        """Returns ImageNet's framing: resize the short side to 256 and crop the centre 224, scaled to `size`."""
        return cls(size, round(size * 256 / 224))


def centre_view(image: Image.Image, framing: Framing) -> np.ndarray:
    """Returns the uint8 [size, size, 3] evaluation view of an image."""
    size, short = framing.size, framing.resized
    width, height = (short if framing.squash else int(short * side / min(image.size)) for side in image.size)
    if framing.as_transformers:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        pixels = F.interpolate(pixels, (height, width), mode=framing.resample.name.lower(), antialias=True)
        resized = pixels[0].permute(1, 2, 0).numpy()
        left, top = (width - size) // 2, (height - size) // 2
    else:
        resized = np.asarray(image.resize((width, height), framing.resample))
        left, top = round((width - size) / 2), round((height - size) / 2)
    return resized[top : top + size, left : left + size]
