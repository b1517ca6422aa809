"""Writes synthetic datasets of the published sizes and a random ResNet-18, so that nothing is downloaded."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import models

from benchmarks.common import made_up_vocabulary


class Size(NamedTuple):
    """The counts of a synthetic dataset. `images` has those of train, val and test."""

    name: str
    preset: str
    attrs: int
    objs: int
    seen: int
    unseen: tuple[int, int]  # the unseen pairs of val and of test
    images: tuple[int, int, int]
    picture: tuple[int, int] = (400, 300)


MIT_STATES = Size("MIT-States' size", "mit-states", 115, 245, 1262, (300, 400), (30_338, 10_420, 12_995))
VAW_CZSL = Size("VAW-CZSL's size", "vaw-czsl", 440, 541, 11_175, (2322, 2470), (72_203, 9524, 10_856))
TOY = Size("a toy size", "shapes", 4, 4, 12, (2, 2), (48, 8, 8), (40, 30))


def write_dataset(size, folder):
    """Writes a dataset that repeats 64 images of smooth noise, and returns the path of its labels file.

    Each file ends in different bytes, which decoders ignore, so that every image has its own key.
    """
    generator = np.random.default_rng(0)
    pictures = []
    rows = ["image,attr,obj,set"]
    for _ in range(64):
        noise = generator.integers(256, size=(size.picture[1] // 10, size.picture[0] // 10, 3), dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(noise).resize(size.picture).save(file, "JPEG")
        pictures.append(file.getvalue())
    vocabulary = made_up_vocabulary(size.attrs, size.objs, size.seen, sum(size.unseen))
    unseen = np.split(generator.permutation(vocabulary.unseen), size.unseen[:1])
    lists = [vocabulary.seen, *(np.concatenate([subset, vocabulary.seen[: len(subset)]]) for subset in unseen)]
    folder.mkdir()
    for split, pairs, count in zip(("train", "val", "test"), lists, size.images, strict=True):
        for attr, obj in np.resize(pairs, (count, 2)):
            (folder / f"{len(rows)}.jpg").write_bytes(pictures[len(rows) % 64] + str(len(rows)).encode())
            rows.append(f"{len(rows)}.jpg,a{attr},o{obj},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return str((folder / "labels.csv").absolute())


def write_resnet(torch_home):
    """Saves random ResNet-18 weights where torchvision looks for the real ones if TORCH_HOME is `torch_home`."""
    path = Path(torch_home, "hub", "checkpoints", Path(models.ResNet18_Weights.IMAGENET1K_V1.url).name)
    path.parent.mkdir(parents=True)
    torch.manual_seed(0)
    torch.save(models.resnet18().state_dict(), path)
