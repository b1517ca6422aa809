from torch import nn
from torch.nn import functional as F

from czsl_bench.api import Method
from czsl_bench.layers import Words


class Additive(Method):
    """Embeds a pair as the sum of its two word vectors."""

    class Config(Method.Config):  # change these with --set method.NAME=VALUE
        scale: float = 20

    def __init__(self, task, config):
        super().__init__(task, config)  # keeps self.task, self.config and self.seen
        self.words = Words(task)
        self.image_embedder = nn.Linear(task.feature_dim, self.words.width)

    def embed_images(self, x):
        return F.normalize(self.image_embedder(x), dim=1)

    def embed_pairs(self, pairs):
        attrs, objs = self.words(pairs)
        return F.normalize(attrs + objs, dim=1)

    def forward(self, batch):
        cosines = self.score(self.embed_images(batch.x), self.embed_pairs(self.seen))
        return {"ce": F.cross_entropy(self.config.scale * cosines, batch.pair)}
