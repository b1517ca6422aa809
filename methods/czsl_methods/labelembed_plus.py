"""LabelEmbed+: the baseline of Nagarajan and Grauman, "Attributes as Operators", ECCV 2018.

A small network composes two word vectors, and a triplet loss pulls each image towards its pair.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from czsl_bench.api import Batch, Method, Task
from czsl_bench.layers import PairLinear, Words, on_host, other_pairs, triplet


class LabelEmbedPlus(Method):
    """LabelEmbed+: composes two word vectors with an MLP, and trains with a triplet loss."""

    class Config(Method.Config):
        """The hyperparameters of LabelEmbedPlus."""

        margin: NonNegativeFloat = 0.5
        """The margin of the triplet loss."""

    config: Config

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.words = Words(task)
        width = self.words.width
        self.image_embedder = nn.Sequential(nn.Linear(task.feature_dim, width), nn.ReLU())
        self.hidden = PairLinear(width, 2 * width)
        self.output = nn.Sequential(nn.ReLU(), nn.Linear(2 * width, width), nn.ReLU())

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        rows = torch.cat([batch.pair, other_pairs(batch, len(self.seen))[:, 0]])
        if on_host(rows):  # on a CPU, embed each distinct pair only once
            distinct, place = rows.unique(return_inverse=True)
            g = self.embed_pairs(self.seen[distinct]).index_select(0, place)
        else:
            g = self.embed_pairs(self.seen[rows])
        g_true, g_wrong = g.chunk(2)
        return {"triplet": triplet(self.embed_images(batch.x), g_true, g_wrong, self.config.margin).mean()}

    def embed_images(self, x: Tensor) -> Tensor:
        return self.image_embedder(x)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return self.output(self.hidden(self.words, pairs))

    def score(self, images: Tensor, pairs: Tensor) -> Tensor:
        return -torch.cdist(images, pairs)
