"""A cosine classifier in which the object decides how much of the attribute enters a pair's embedding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Task
from czsl_bench.layers import Words


class Gated(Method):
    class Config(Method.Config):
        width: int = 128
        temperature: float = 0.05
        gate: bool = True
        attr_weight: float = 1.0  # of the attribute, when scoring; training always has 1

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.words = Words(task)
        self.image = nn.Linear(task.feature_dim, config.width)
        self.attr = nn.Linear(self.words.width, config.width)
        self.obj = nn.Linear(self.words.width, config.width)
        self.gate = nn.Linear(self.words.width, config.width) if config.gate else None

    def embed_images(self, x: Tensor) -> Tensor:
        return F.normalize(self.image(x), dim=1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        attr_words, obj_words = self.words(pairs)
        attr = self.attr(attr_words)
        if self.gate is not None:
            attr = 2 * torch.sigmoid(self.gate(obj_words)) * attr
        weight = 1.0 if self.training else self.config.attr_weight
        return F.normalize(weight * attr + self.obj(obj_words), dim=1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        cosines = self.score(self.embed_images(batch.x), self.embed_pairs(self.seen))
        return {"ce": F.cross_entropy(cosines / self.config.temperature, batch.pair)}
