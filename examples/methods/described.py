import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from czsl_bench.api import Method, Needs, Prompts, as_words


class Described(Method):
    """Learns the first words of the prompt, and a linear adapter on the image feature."""

    needs = Needs(text=True)

    def __init__(self, task, config):
        super().__init__(task, config)
        self.prefix = nn.Parameter(task.text.token_vectors("a photo of", opening=True).clone())
        self.adapter = nn.Linear(task.feature_dim, task.feature_dim)
        for kind, names in (("attr", task.attrs), ("obj", task.objs)):
            tokens = [task.text.token_vectors(as_words(name)) for name in names]
            self.register_buffer(f"{kind}_tokens", pad_sequence(tokens, batch_first=True), persistent=False)
            self.register_buffer(f"{kind}_lengths", torch.tensor([len(each) for each in tokens]), persistent=False)

    def embed_images(self, x):
        return F.normalize(x + self.adapter(x), dim=1)

    def embed_pairs(self, pairs):
        parts = [(self.attr_tokens, self.attr_lengths), (self.obj_tokens, self.obj_lengths)]
        return F.normalize(self.task.text.encode_prompts(Prompts(self.prefix, parts, pairs)), dim=1)

    def forward(self, batch):
        cosines = self.score(self.embed_images(batch.x), self.embed_pairs(self.seen))
        return {"ce": F.cross_entropy(self.task.text.logit_scale * cosines, batch.pair)}
