"""Computes probes, which are a few numbers from a made-up image that show if the views or the backbone changed."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from czsl_bench import draws
from czsl_bench.probing import agree, rounded

ImageProbe = dict[str, list[float]]
VIEWS = 16
_FEATURES = 8


def made_up_image(width: int, height: int) -> Image.Image:
    """Returns coloured blocks with sharp edges, which any change of colour, position or sharpness affects."""
    colours = draws.uniform(torch.tensor(draws.key_of("probe")), 12 * 12 * 3).view(12, 12, 3)
    return Image.fromarray((255 * colours).byte().numpy()).resize((width, height), Image.Resampling.NEAREST)


def feature_probe(pooled: Tensor) -> ImageProbe:
    """Returns a few values of one image's pooled features."""
    return {"backbone features": rounded(pooled[:: max(len(pooled) // _FEATURES, 1)].tolist())}


def view_probe(views: Sequence[np.ndarray]) -> ImageProbe:
    """Returns statistics of the colours and the sharpness of some training views."""
    pixels = np.stack(views).astype(np.float32) / 255
    half = pixels.shape[1] // 2
    corners = np.concatenate([pixels[:, :half, :half].mean((1, 2)), pixels[:, half:, half:].mean((1, 2))], axis=1)
    sharpness = np.sqrt(np.square(np.diff(pixels, axis=2)).mean())
    return {"training views": rounded([*corners.mean(0), *corners.std(0), sharpness])}


def stored_probe(about: Path) -> ImageProbe | None:
    """Returns the probe in a bank's description. A bank of an earlier release has none."""
    with suppress(OSError, ValueError, KeyError):
        return dict(json.loads(about.read_bytes())["probe"])
    return None


def probes_agree(first: Mapping[str, list[float]], second: Mapping[str, list[float]], tolerance: float) -> bool:
    """Returns whether all entries that both probes have agree within the tolerance."""
    return all(agree(numbers, second.get(name, numbers), tolerance) for name, numbers in first.items())
