"""One split of a dataset as a torch Dataset, for a training loop of your own."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from czsl_bench.api import Needs
from czsl_bench.config.settings import Protocol
from czsl_bench.data.dataset import Dataset
from czsl_bench.data.images import own_size_limit
from czsl_bench.features import crops
from czsl_bench.features.augmenting import Augmentation
from czsl_bench.features.backbones import IMAGENET_MEAN, IMAGENET_STD
from czsl_bench.features.viewing import Viewing, ViewMaker
from czsl_bench.scripting.evaluating import columns_and_labels
from czsl_bench.training.sampler import Sampler


class Sample(NamedTuple):
    """One item of a `SplitDataset`.

    Attributes:
        image: The [3, H, W] image, after the transform.
        attr: The index of its attribute in the dataset's `attrs`.
        obj: The index of its object in the dataset's `objs`.
        pair: The index of its pair in the dataset's `pairs`.
    """

    image: Tensor
    attr: int
    obj: int
    pair: int


def normalize_as_imagenet(pixels: Tensor) -> Tensor:
    """Turns uint8 [..., 3, H, W] pixels into floats, with ImageNet's mean and standard deviation."""
    mean, std = (torch.tensor(each, device=pixels.device)[:, None, None] for each in (IMAGENET_MEAN, IMAGENET_STD))
    return (pixels / 255 - mean) / std


class SplitDataset(data.Dataset[Sample]):
    """The images of one split, in the views that the harness gives to every method.

    Attributes:
        attrs: The names of the attributes.
        objs: The names of the objects.
        pairs: [P, 2] attribute and object indices. The training pairs come first. For val and test, the unseen
            candidates follow, and then any true pair that is not a candidate.
        pair_names: The same pairs, by their names.
        seen: [P] booleans, which are true for the training pairs.
        labels: [N] indices into `pairs`, one for each image.
        images: The N file names, relative to the dataset's folder.
    """

    def __init__(
        self,
        dataset: Dataset,
        split_name: str,
        protocol: Protocol,
        viewing: Viewing,
        seed: int,
        transform: Callable[[Tensor], Tensor],
    ) -> None:
        split = dataset.split
        images = dataset.images(split_name)
        chosen = dataset.shots(protocol.shots, seed) if split_name == "train" else np.arange(len(images.paths))
        codes, labels = columns_and_labels(dataset, split_name, protocol.world)
        # `czsl_bench.evaluate` reads these three attributes.
        self.source = dataset
        self.split_name = split_name
        self.world = protocol.world
        self.attrs = split.attrs
        self.objs = split.objs
        self.pairs = torch.tensor(split.decode(codes))
        self.pair_names = split.names(codes)
        self.seen = torch.arange(len(codes)) < len(split.seen)
        self.labels = torch.tensor(labels[chosen])
        self.images = split.images[split.rows(split_name)][chosen].tolist()
        self._paths = [images.paths[row] for row in chosen]
        self._keys = images.keys[chosen]
        self._viewing = viewing.for_split(split_name)
        self._transform = transform
        self._sampler = Sampler(self.pairs[self.labels], self._viewing.count, seed, Needs())
        self._view_keys = torch.zeros(len(chosen), dtype=torch.long).share_memory_()  # so that workers see set_epoch
        self._augmentation: Augmentation | None = None
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Gives each training image its view for an epoch. Call it before each epoch.

        Args:
            epoch: The number of the epoch, counted from 0.
        """
        numbers = self._sampler.in_order(epoch).roles[0].views
        count = self._viewing.count
        if isinstance(count, int) and count:
            numbers = crops.view_keys(torch.tensor(self._keys), count).gather(1, numbers[:, None])[:, 0]
        self._view_keys.copy_(numbers)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Sample:
        pair = int(self.labels[index])
        attr, obj = self.pairs[pair].tolist()
        pixels = torch.tensor(self._view(index).copy()).permute(2, 0, 1)
        return Sample(self._transform(pixels), attr, obj, pair)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_augmentation": None}  # a transform file's functions cannot be pickled

    def _view(self, index: int) -> np.ndarray:
        viewing = self._viewing
        arguments = self._paths[index], int(self._keys[index]), [int(self._view_keys[index])]
        if viewing.augment == "crop":
            return ViewMaker(viewing)(*arguments)[0]
        # A DataLoader's worker cannot start processes, so the augmentation runs here.
        self._augmentation = self._augmentation or Augmentation(viewing.augment, viewing.source, viewing.framing)
        with _keeping_random_state(), own_size_limit():
            return self._augmentation.views(*arguments)[0]


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
