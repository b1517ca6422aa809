import torch
from torch import nn
from torch.nn import functional as F

from czsl_bench.api import Method


class Adversarial(Method):
    """Scores an attribute from a feature in which a critic cannot find the object."""

    def __init__(self, task, config):
        super().__init__(task, config)
        self.hide_object = nn.Linear(task.feature_dim, 64)
        self.attr_head = nn.Linear(64, len(task.attrs))
        self.obj_head = nn.Linear(task.feature_dim, len(task.objs))
        self.critic = nn.Linear(64, len(task.objs))

    def own_optimizers(self, lr):
        return {"critic": torch.optim.Adam(self.critic.parameters(), lr, betas=(0.5, 0.999))}

    def own_step(self, batch, update):
        hidden = self.hide_object(batch.x)
        guesses = self.critic(hidden)
        self.log("critic_accuracy", guesses.argmax(1) == batch.obj)
        update({"critic": F.cross_entropy(guesses, batch.obj)}, "critic")
        update(
            {
                "attr": F.cross_entropy(self.attr_head(hidden), batch.attr),
                "obj": F.cross_entropy(self.obj_head(batch.x), batch.obj),
                "confusion": -0.1 * self.critic(hidden).log_softmax(1).mean(),
            }
        )

    def embed_images(self, x):
        return torch.cat([self.attr_head(self.hide_object(x)).log_softmax(1), self.obj_head(x).log_softmax(1)], 1)

    def embed_pairs(self, pairs):
        attrs, objs = F.one_hot(pairs[:, 0], len(self.task.attrs)), F.one_hot(pairs[:, 1], len(self.task.objs))
        return torch.cat([attrs, objs], 1).float()
