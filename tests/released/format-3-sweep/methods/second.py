import torch
from torch import nn
from torch.nn import functional as F

from czsl_bench.api import Method


class Sum(Method):
    def __init__(self, task, config):
        super().__init__(task, config)
        self.attrs = nn.Parameter(torch.randn(len(task.attrs), 16) / 10)
        self.objs = nn.Parameter(torch.randn(len(task.objs), 16) / 10)
        self.image = nn.Linear(task.feature_dim, 16)

    def embed_images(self, x):
        return self.image(x)

    def embed_pairs(self, pairs):
        return self.attrs[pairs[:, 0]] + self.objs[pairs[:, 1]]

    def forward(self, batch):
        scores = self.embed_images(batch.x) @ self.embed_pairs(self.seen).T
        return {"ce": F.cross_entropy(scores, batch.pair)}
