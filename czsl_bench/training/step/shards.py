"""Divides an epoch into steps, and a step into micro-batches."""

import itertools
import math

from czsl_bench.config.settings import Train
from czsl_bench.training.sampler import Shard, batch_shards


def step_shards(images: int, train: Train, rank: int, ranks: int) -> list[list[Shard]]:
    """Returns, for each step of an epoch, this rank's shard of each micro-batch.

    All ranks make the same number of passes, because a loss may communicate between ranks.
    """
    steps = []
    for whole in batch_shards(images, train.batch_size, 0, 1):
        size = whole.batch_size
        passes = math.ceil(size / (train.micro_batch * ranks)) if train.micro_batch else 1
        passes = max(min(passes, size // (2 * ranks)), 1)  # BatchNorm needs two images
        edges = [whole.places.start + size * index // passes for index in range(passes + 1)]
        shards = []
        for start, stop in itertools.pairwise(edges):
            (mine,) = batch_shards(stop - start, stop - start, rank, ranks)
            shards.append(mine._replace(places=slice(start + mine.places.start, start + mine.places.stop)))
        steps.append(shards)
    return steps
