"""An adapter that lets czsl-bench score, or train, a model whose forward(batch, pairs) gives logits."""

from pathlib import Path

import torch
from torch.nn import functional as F

from czsl_bench.api import Method, Needs

from .model import PairClassifier


class Ported(Method):
    class Config(Method.Config):
        checkpoint: Path | None = None  # its content is hashed into the experiment's id

    needs = Needs(inputs=("pixels",))  # the model has a backbone of its own

    def __init__(self, task, config):
        super().__init__(task, config)
        self.model = PairClassifier(len(task.attrs), len(task.objs))
        if config.checkpoint:
            self.model.load_state_dict(torch.load(config.checkpoint, map_location="cpu", weights_only=True))
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)

    def embed_images(self, x):
        """The harness gives uint8 [B, H, W, 3] pixels. The model takes normalised [B, 3, H, W] images."""
        return (x["pixels"].permute(0, 3, 1, 2).contiguous() / 255 - self.mean) / self.std

    def embed_pairs(self, pairs):
        return pairs

    def score(self, images, pairs):
        return self.model([images], pairs)  # this model reads its images from batch[0]

    def forward(self, batch):
        return {"ce": F.cross_entropy(self.score(self.embed_images(batch.x), self.seen), batch.pair)}
