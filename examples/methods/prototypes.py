import torch
from torch.nn import functional as F

from czsl_bench.api import Method


class Prototypes(Method):
    """Embeds each attribute and each object as the mean of its training images."""

    def __init__(self, task, config):
        super().__init__(task, config)
        self.register_buffer("attrs", torch.zeros(len(task.attrs), task.feature_dim))
        self.register_buffer("objs", torch.zeros(len(task.objs), task.feature_dim))
        self.register_buffer("centre", torch.zeros(task.feature_dim))

    def study(self, training, epoch):
        self.centre.copy_(sum(batch.x.sum(0) for batch in training.batches()) / len(training.pair))
        for batch in training.batches():
            self.attrs.index_add_(0, batch.attr, self.embed_images(batch.x))
            self.objs.index_add_(0, batch.obj, self.embed_images(batch.x))

    def embed_images(self, x):
        return F.normalize(x - self.centre, dim=1)

    def embed_pairs(self, pairs):
        return F.normalize(self.attrs[pairs[:, 0]], dim=1) + F.normalize(self.objs[pairs[:, 1]], dim=1)
