"""CompCos: Mancini, Naeem, Xian and Akata, "Open World Compositional Zero-Shot Learning", CVPR 2021.

CompCos is a cosine classifier over pairs. In the open world, an unseen pair's feasibility sets its margin in the loss,
and a threshold on the feasibility may rule the pair out at test time.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from czsl_bench.api import Batch, Dropping, Method, OpenWorldOnly, Task
from czsl_bench.layers import PairLinear, Words, feasibility, feasibility_thresholds, mlp


class CompCos(Method):
    """CompCos: a cosine classifier over pairs, with feasibility margins in the open world."""

    class Config(Method.Config):
        """The hyperparameters of CompCos."""

        hidden: PositiveInt = 768
        """The hidden width of the image embedder."""
        dropout: float = Field(0.5, ge=0, lt=1)
        """The dropout probability in the image embedder."""
        scale: PositiveFloat = 20
        """The factor on the cosine similarities in the loss (s)."""
        margin: NonNegativeFloat = 0.4
        """The factor on an unseen pair's feasibility that gives its margin in the open-world loss (alpha)."""
        warmup_epochs: PositiveInt = 15
        """The number of epochs over which the open-world margins rise from 0 to their full size (E)."""
        thresholds: Annotated[NonNegativeInt | Literal["authors"], OpenWorldOnly()] = "authors"
        """The number of open-world feasibility thresholds that are tried on val, at quantiles of the feasibility.

        `"authors"` tries the authors' 50 evenly spaced thresholds, and `0` tries none.
        """

    config: Config
    all_pairs: Tensor
    margins: Tensor | None  # one for each of all pairs, or None while only the seen pairs are classes
    feasible: Tensor | None = None  # the feasibility under the current weights, computed when an option needs it

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.words = Words(task)
        self.image_embedder = mlp(task.feature_dim, config.hidden, self.words.width, config.dropout)
        self.composer = PairLinear(self.words.width, self.words.width)
        all_pairs = torch.cartesian_prod(torch.arange(len(task.attrs)), torch.arange(len(task.objs)))
        self.register_buffer("all_pairs", all_pairs, persistent=False)
        self.register_buffer("margins", None, persistent=False)
        self.register_load_state_dict_post_hook(_forget_feasibility)

    def start_epoch(self, epoch: int) -> None:
        self.feasible = None
        if self.task.world == "closed" or epoch == 0:
            self.margins = None
            return
        r = feasibility(self.words.attrs, self.words.objs, self.seen).nan_to_num(posinf=0)
        margins = self.config.margin * min(1, epoch / self.config.warmup_epochs) * r.flatten()
        # Update in place, because a CUDA graph reads the margins from a fixed address.
        self.margins = margins if self.margins is None else self.margins.copy_(margins)

    def start_scoring(self) -> None:
        self.feasible = None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        u = self.embed_images(batch.x)
        if self.margins is None:
            cosines = self.score(u, self.embed_pairs(self.seen))
            labels = batch.pair
        else:
            cosines = self.score(u, self.embed_pairs(self.all_pairs)) - self.margins
            labels = batch.attr * len(self.task.objs) + batch.obj
        return {"ce": F.cross_entropy(self.config.scale * cosines, labels)}

    def embed_images(self, x: Tensor) -> Tensor:
        return F.normalize(self.image_embedder(x), dim=1)

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        return F.normalize(self.composer(self.words, pairs), dim=1)

    def options(self) -> list[float]:
        if self.task.world == "closed":
            return []
        self.feasible = feasibility(self.words.attrs, self.words.objs, self.seen)
        return feasibility_thresholds(self.feasible, self.config.thresholds)

    def dropping(self) -> Dropping:
        if self.feasible is None:
            self.feasible = feasibility(self.words.attrs, self.words.objs, self.seen)
        return Dropping(self.feasible, -1)


def _forget_feasibility(method: CompCos, _: object) -> None:
    method.feasible = None
