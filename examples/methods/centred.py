import torch
from torch.nn import functional as F

from czsl_bench.api import Needs
from czsl_methods.compcos import CompCos


class Centred(CompCos):
    """CompCos with a shift of the features, which learns at test time to make the scores confident."""

    needs = Needs(adapts=True)
    adapting_batch = 16

    def start_adapting(self, pairs):
        self.candidates = self.embed_pairs(pairs).detach()
        self.shift = torch.zeros(self.task.feature_dim, device=pairs.device, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.shift], lr=0.01)

    def score_adapting(self, x):
        scores = self.embed_images(x + self.shift) @ self.candidates.T
        logits = self.config.scale * scores
        self.optimizer.zero_grad()
        F.cross_entropy(logits, logits.softmax(1)).backward()
        self.optimizer.step()
        return scores
