"""A stand-in for the model in your own repository. It knows nothing about czsl-bench."""

import torch
from torch import nn
from torch.nn import functional as F


class PairClassifier(nn.Module):
    def __init__(self, attr_count, obj_count, width=64):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, width, 3, stride=2, padding=1),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.BatchNorm1d(width),
        )
        self.attrs = nn.Embedding(attr_count, width)
        self.objs = nn.Embedding(obj_count, width)

    def forward(self, batch, pairs):
        """Returns [B, P] logits. batch[0] is [B, 3, H, W] images, and pairs is [P, 2] attribute and object indices."""
        images = F.normalize(self.encoder(batch[0]), dim=1)
        composed = F.normalize(self.attrs(pairs[:, 0]) + self.objs(pairs[:, 1]), dim=1)
        return 20 * torch.mm(images, composed.T)
