"""A plain training step that works like the released OADis code. This is our code, not the authors'.

For every sample, it decodes an image, augments it and runs the float32 backbone. The losses are those of literal.py.
"""

import dataclasses
import random

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks import literal
from benchmarks.common import BACKBONE, timed
from czsl_bench.api import Batch, Partner


class Draws:
    """Loads a training image and its partners. Each comes as pixels, attribute, object and whether it was found."""

    def __init__(self, experiment, mean, std):
        split = experiment.dataset.split
        self.paths = experiment.dataset.images("train").paths
        self.labels = list(map(tuple, split.decode(split.labels[split.rows("train")]).tolist()))
        self.rows = {tuple(pair): row for row, pair in enumerate(split.decode(split.seen).tolist())}
        self.sides = (0, 1) if experiment.model_spec.needs.partners else ()
        crop = transforms.RandomResizedCrop(experiment.settings.protocol.image_size)
        self.augment = transforms.Compose(
            [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(mean, std)]
        )
        self.sharing = {}
        for image, pair in enumerate(self.labels):
            for side in self.sides:
                self.sharing.setdefault((side, pair[side]), []).append(image)

    def __getitem__(self, image):
        pair = self.labels[image]
        drawn = [(image, True)]
        for side in self.sides:
            choices = [other for other in self.sharing[side, pair[side]] if self.labels[other] != pair]
            drawn.append((random.choice(choices or [image]), bool(choices)))
        loaded = [
            (self.augment(Image.open(self.paths[i]).convert("RGB")), *self.labels[i], found) for i, found in drawn
        ]
        return self.rows[pair], image, loaded


class Baseline:
    """Trains an experiment's method without a feature bank or any other optimisation."""

    def __init__(self, experiment, network=None, device="cpu"):
        """`network` computes feature maps from images. The default is the backbone that the photo benchmarks use."""
        self.device = torch.device(device)
        self.batch_size = experiment.settings.train.batch_size
        self.method = experiment.model_spec.build(0, device).method
        self.losses = literal.LOSSES[experiment.run.method]
        if (task := self.method.task).heldout is not None:
            self.method.task = dataclasses.replace(task, heldout=task.heldout.to(device))
        self.optimizer = torch.optim.Adam(self.method.param_groups(experiment.settings.train.lr), weight_decay=5e-5)
        if network is None:
            network = timm.create_model(BACKBONE.removeprefix("timm:"), pretrained=True, num_classes=0, global_pool="")
        self.network = network.eval().to(device)
        self.draws = Draws(experiment, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)

    @torch.no_grad()
    def features(self, pixels):
        parts = pixels.split(16) if pixels.is_cpu else [pixels]  # on a CPU, small batches are faster
        maps = torch.cat([self.network(part) for part in parts])
        return maps if self.method.needs.maps else maps.mean((2, 3))

    def step(self, rows, images, loaded):
        loaded = [[column.to(self.device, non_blocking=True) for column in role] for role in loaded]
        main, *partners = (Partner(self.features(pixels), *labels) for pixels, *labels in loaded)
        batch = Batch(*main[:3], rows.to(self.device), images.to(self.device), *partners)
        self.optimizer.zero_grad()
        total = sum(self.losses(self.method, batch).values())
        total.backward()
        self.optimizer.step()
        total.item()

    def epoch_seconds(self, workers=0, steps=1):
        """Times a few full steps after a warm-up that fills the loader's queues, and scales the time to one epoch."""
        count = len(self.draws.paths)
        size = min(self.batch_size, 256, count)
        first = [size] * workers or [8]
        # More batches follow the timed ones, so that the workers stay as busy as in a real epoch.
        order = [random.sample(range(count), each) for each in [*first, *[size] * (steps + 2 * workers)]]
        pinned = self.device.type == "cuda"
        batches = iter(DataLoader(self.draws, batch_sampler=order, num_workers=workers, pin_memory=pinned))

        def take(number):
            for _ in range(number):
                self.step(*next(batches))

        take(len(first))
        return timed(lambda: take(steps)) * count / (size * steps)
