"""Says which views of its images a protocol uses, and makes those views from the image files."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image

from czsl_bench.config.settings import AUGMENTATIONS, Protocol
from czsl_bench.data.dataset import ImageSet
from czsl_bench.data.images import own_size_limit, read_image
from czsl_bench.errors import UserError
from czsl_bench.features import crops
from czsl_bench.features.augmenting import Augmentation, Augmenters
from czsl_bench.features.backbones import own_framing
from czsl_bench.features.crops import Framing
from czsl_bench.features.image_probe import VIEWS, ImageProbe, made_up_image, view_probe
from czsl_bench.files import content_key, read_text
from czsl_bench.plugins.syntax import syntax_digest

_IMAGES_TRIED = 8
_SMALLEST_PROBE_IMAGE = 512  # a transform file may crop before it resizes


@dataclass(frozen=True)
class Viewing:
    """The settings that determine an image's views."""

    framing: Framing
    count: int | str = 0  # the number of training views, 0 for the centre view, or "fresh"
    augment: str = "crop"
    source: str = ""  # the text of the transform file, if there is one

    @classmethod
    def of(cls, protocol: Protocol) -> Self:
        """Returns the settings for a protocol's training views."""
        size = protocol.image_size
        augment = protocol.augment
        framing = own_framing(protocol.backbone, size) if protocol.resize == "backbone" else Framing.imagenet(size)
        if not protocol.views:
            return cls(framing)
        source = "" if augment in AUGMENTATIONS else read_text(Path(augment).expanduser())
        return cls(framing, protocol.views, augment, source)

    def for_split(self, split_name: str) -> Self:
        """Returns the settings for one split. Val and test always use the centre view."""
        return self if split_name == "train" else replace(self, count=0, augment="crop", source="")

    @property
    def code(self) -> str:
        """A digest of the transform file, without its comments and formatting."""
        return "" if self.augment in AUGMENTATIONS else syntax_digest(self.source.encode())

    def key(self) -> list[object]:
        """Returns what is hashed into a bank's name, apart from the size and the count. It is empty by default."""
        key: list[object] = []
        uses_framing = not self.count or self.augment in ("flip", "mild")
        if uses_framing and self.framing != Framing.imagenet(self.framing.size):
            key.extend(self.framing)
        if self.augment != "crop":
            key.append(self.code or self.augment)
        return key

    @cached_property
    def probe(self) -> ImageProbe:
        """Some numbers from the training views of a made-up image. They change if the augmentation does."""
        if not self.count:
            return {}
        side = max(2 * self.framing.size, _SMALLEST_PROBE_IMAGE if self.source else 0)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "probe.bmp")
            made_up_image(side + side // 4, side).save(path)
            try:
                return view_probe(ViewMaker(self)(path, content_key(path.read_bytes()), range(VIEWS)))
            except UserError:  # a transform may work only on images like the dataset's, on which it has been tried
                return {}

    def try_on(self, images: ImageSet) -> None:
        """Raises UserError if a transform file fails on a sample of these images, or is not repeatable."""
        if self.augment not in AUGMENTATIONS:
            make = ViewMaker(self)
            sample = slice(None, None, max(len(images.paths) // _IMAGES_TRIED, 1))
            for path, key in zip(images.paths[sample], images.keys[sample].tolist(), strict=True):
                if not np.array_equal(make(path, key, [0, 1]), make(path, key, [1, 0])[::-1]):
                    raise UserError(
                        f"The transform of {self.augment} gives two views for one seed. It must keep no state, and "
                        "must draw only from the global generators of torch, NumPy and Python."
                    )


class ViewMaker:
    """Makes views from image files. Any thread may call it. Create it before threads start, because it may fork."""

    def __init__(self, viewing: Viewing, workers: int = 1) -> None:
        self.viewing = viewing
        self.augmenters = None
        if viewing.augment != "crop":
            self.augmenters = Augmenters(Augmentation(viewing.augment, viewing.source, viewing.framing), workers)

    def __call__(self, path: Path, image_key: int, view_keys: Sequence[int]) -> list[np.ndarray]:
        """Returns one uint8 [H, W, 3] view for each key."""
        if self.augmenters:
            return self.augmenters.views(path, image_key, view_keys)
        with own_size_limit():
            return self._plain_views(read_image(path, image_key), view_keys)

    def _plain_views(self, image: Image.Image, view_keys: Sequence[int]) -> list[np.ndarray]:
        framing = self.viewing.framing
        if not self.viewing.count:
            return [crops.centre_view(image, framing)]
        chances = crops.crop_draws(torch.tensor(view_keys, device="cpu"))
        return [crops.training_view(image, framing.size, chance) for chance in chances]
