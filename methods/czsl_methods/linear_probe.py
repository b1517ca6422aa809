"""The linear probe: one logistic regression for the attribute and one for the object, on standardised features.

It composes nothing and reads no word vectors, so it shows what a method adds to the features that it was given.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from czsl_bench.api import Batch, Method, Needs, Task, TrainingSet

Inputs = dict[str, Tensor]
Reads = Annotated[frozenset[Literal["pooled", "stage1", "stage2", "stage3", "stage4"]], Field(min_length=1)]
_SMALLEST_SPREAD = 1e-6


class Probe(nn.Module):
    """A linear classifier on the concatenated and standardised inputs that `reads` names."""

    centre: Tensor
    spread: Tensor

    def __init__(self, task: Task, reads: Reads, classes: int) -> None:
        super().__init__()
        self.reads = sorted(reads)
        width = sum(task.input_shapes[name][0] for name in self.reads)
        self.linear = nn.Linear(width, classes)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def features(self, x: Inputs) -> Tensor:
        """Returns the [B, width] features before standardisation. A stage's map is averaged over its positions."""
        return torch.cat([x[name] if name == "pooled" else x[name].mean((2, 3)) for name in self.reads], dim=1)

    def standardise_by(self, features: Tensor) -> None:
        """Stores the mean and the standard deviation of the training features."""
        spread, centre = torch.std_mean(features.float(), dim=0, correction=0)
        self.centre.copy_(centre)
        self.spread.copy_(spread.where(spread > _SMALLEST_SPREAD, 1))  # a constant feature is not scaled

    def forward(self, x: Inputs) -> Tensor:
        return self.linear((self.features(x) - self.centre) / self.spread)


class LinearProbe(Method):
    """The linear probe: one logistic regression for the attribute, and one for the object."""

    class Config(Method.Config):
        """The hyperparameters of LinearProbe."""

        attr_reads: Reads = frozenset({"pooled"})
        """The inputs of the attribute classifier: `"pooled"`, or `"stage1"` to `"stage4"`, averaged over positions."""
        obj_reads: Reads = frozenset({"pooled"})
        """The inputs of the object classifier, with the same choices as `attr_reads`."""

    closed_vocabulary = True

    @classmethod
    def needs_for(cls, config: Config) -> Needs:
        return Needs(inputs=tuple(sorted(config.attr_reads | config.obj_reads)))

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.attr_probe = Probe(task, config.attr_reads, len(task.attrs))
        self.obj_probe = Probe(task, config.obj_reads, len(task.objs))

    def study(self, training: TrainingSet, epoch: int) -> None:
        if epoch == 0:
            probes = self.attr_probe, self.obj_probe
            found = [[probe.features(batch.x) for probe in probes] for batch in training.batches()]
            for probe, features in zip(probes, zip(*found, strict=True), strict=True):
                probe.standardise_by(torch.cat(features))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "attr": F.cross_entropy(self.attr_probe(batch.x), batch.attr),
            "obj": F.cross_entropy(self.obj_probe(batch.x), batch.obj),
        }

    def embed_images(self, x: Inputs) -> tuple[Tensor, Tensor]:
        return self.attr_probe(x).log_softmax(1), self.obj_probe(x).log_softmax(1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return pairs

    def score(self, images: tuple[Tensor, Tensor], pairs: Tensor) -> Tensor:
        by_attr, by_obj = images
        return by_attr.index_select(1, pairs[:, 0]) + by_obj.index_select(1, pairs[:, 1])
