"""TOMCAT: Yan and Feng, "Test-time Comprehensive Knowledge Accumulation for Compositional Zero-Shot Learning", NeurIPS
2025.

The base model is CSP with a trainable prefix and Troika's adapters. At test time, TOMCAT keeps each pair's most
confident images, whose mean is the pair's prototype. It learns a correction of every prompt and every prototype, one
image at a time.
"""

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Needs, Task
from czsl_methods.csp import CSP
from czsl_methods.troika import Adapter


def entropy(logits: Tensor) -> Tensor:
    """Returns the entropy of the softmax of one vector of logits."""
    return -(logits.softmax(0) * logits.log_softmax(0)).sum()


class TOMCAT(CSP):
    """TOMCAT: adapts prompts and image prototypes at test time, without labels."""

    class Config(CSP.Config):
        """The hyperparameters of TOMCAT."""

        adapter_width: PositiveInt = 64
        """The hidden width of the adapters in the image tower."""
        adapter_dropout: float = Field(0.1, ge=0, lt=1)
        """The dropout probability in the adapters."""
        adapts: bool = True
        """If true, the method adapts at test time. If false, only the base model is evaluated."""
        queue: PositiveInt = 3
        """The number of most confident test images that are kept for each pair."""
        test_lr: PositiveFloat = 1e-6
        """The learning rate of test-time adaptation."""
        test_decay: NonNegativeFloat = 1e-4
        """The weight decay of test-time adaptation."""
        prototype_weight: NonNegativeFloat = 1.25
        """The weight of the similarity to a pair's prototype in the score (alpha)."""
        sharpness: NonNegativeFloat = 10
        """How fast the prototype's term in the score falls as the cosine similarity falls (beta)."""
        gate_scale: NonNegativeFloat = 1.5
        """How strongly the similarity to the image reduces the correction of a prompt or a prototype (theta)."""
        alignment_weight: NonNegativeFloat = 2.5
        """The weight of the test-time loss that aligns the prototypes with the prompts (lambda)."""

    config: Config

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(image_tower=True, text=True, adapts=config.adapts)

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        tower = self.image_tower
        self.dropped_score = -self.text.logit_scale - 1
        self.context = nn.Parameter(self.prefix.clone())
        self.adapters = nn.ModuleList(
            Adapter(tower.width, config.adapter_width, config.adapter_dropout) for _ in range(2 * tower.depth)
        )

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.context, *super().prompt_parts()[1:]

    def adapt(self, block: int, sublayer: int, stream: Tensor, _: Tensor) -> Tensor:
        """The image tower's adapter, which reads the residual stream."""
        return self.adapters[2 * block + sublayer](stream)

    def embed_images(self, x: Tensor) -> Tensor:
        tower = self.image_tower
        return F.normalize(tower.pool(tower.run(tower.embed(x), adapt=self.adapt)), dim=1)

    def score(self, images: Tensor, pairs: Tensor) -> Tensor:
        return self.text.logit_scale * images @ pairs.T

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": F.cross_entropy(self.score(self.embed_images(batch.x), self.embed_pairs(self.seen)), batch.pair)}

    def start_adapting(self, pairs: Tensor) -> None:
        with torch.no_grad():
            self.texts = self.embed_pairs(pairs)
        self.text_shifts, self.prototype_shifts = (torch.zeros_like(self.texts, requires_grad=True) for _ in range(2))
        self.test_optimizer = torch.optim.AdamW(
            [self.text_shifts, self.prototype_shifts],
            self.config.test_lr,
            eps=1e-3,
            weight_decay=self.config.test_decay,
        )
        self.queues: dict[int, list[tuple[float, Tensor]]] = {}  # each pair's images, with their entropies
        self.prototypes = torch.zeros_like(self.texts)

    def score_adapting(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            images = self.embed_images(x)
        return torch.stack([self.learn_from(image) for image in images])

    def shifted(self, vectors: Tensor, shifts: Tensor, image: Tensor) -> Tensor:
        """Adds the learned corrections to the vectors, gated by their similarity to the image, and normalises them."""
        return F.normalize(vectors + (-self.config.gate_scale * vectors @ image).sigmoid()[:, None] * shifts, dim=1)

    def offer(self, image: Tensor, logits: Tensor) -> None:
        """Offers an image to the queue of its predicted pair, which keeps the images with the lowest entropy."""
        pair = int(logits.argmax())
        entries = [*self.queues.get(pair, []), (float(entropy(logits)), image)]
        queue = sorted(entries, key=lambda entry: entry[0])[: self.config.queue]
        self.queues[pair] = queue
        self.prototypes[pair] = torch.stack([kept for _, kept in queue]).mean(0)

    def learn_from(self, image: Tensor) -> Tensor:
        """Adapts to one image. Returns its [P] scores from after the queue's update and before the gradient step."""
        config = self.config
        scale = self.text.logit_scale
        texts = self.shifted(self.texts, self.text_shifts, image)
        logits = scale * texts @ image
        self.offer(image, logits.detach())
        known = torch.tensor(list(self.queues), device=image.device)
        prototypes = self.shifted(self.prototypes[known], self.prototype_shifts[known], image)
        scores = logits.index_add(
            0, known, config.prototype_weight * (config.sharpness * (prototypes @ image - 1)).exp()
        )
        matches = scale * prototypes @ texts[known].T
        diagonal = torch.arange(len(known), device=image.device)
        alignment = (F.cross_entropy(matches, diagonal) + F.cross_entropy(matches.T, diagonal)) / 2
        self.test_optimizer.zero_grad()
        (entropy(scores) + config.alignment_weight * alignment).backward()
        self.test_optimizer.step()
        return scores.detach()
