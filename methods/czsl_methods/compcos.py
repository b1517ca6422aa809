"""CompCos: Mancini, Naeem, Xian and Akata, "Open World Compositional Zero-Shot Learning", CVPR 2021.

A cosine classifier over pairs. In the open world, how feasible an unseen pair is sets its margin in the loss, and
a threshold on it may rule the pair out at test time.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from czsl_bench.api import Batch, Dropping, Method, OpenWorldOnly, Task
from czsl_bench.layers import PairLinear, Words, feasibility, feasibility_thresholds, mlp


class CompCos(Method):
    class Config(Method.Config):
        hidden: PositiveInt = 768
        dropout: float = Field(0.5, ge=0, lt=1)
        scale: PositiveFloat = 20  # s
        margin: NonNegativeFloat = 0.4  # alpha
        warmup_epochs: PositiveInt = 15  # E
        # Tried on val: the authors' 50, or so many quantiles.
        thresholds: Annotated[NonNegativeInt | Literal["authors"], OpenWorldOnly()] = "authors"

    config: Config
    all_pairs: Tensor
    margins: Tensor | None  # for all pairs, or None while the classes are the seen ones
    feasible: Tensor | None = None  # of the weights that are being scored, once an option needs it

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
        # In place, as a captured step reads them at one address.
        self.margins = margins if self.margins is None else self.margins.copy_(margins)

    def start_scoring(self) -> None:
        self.feasible = None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        u = self.embed_images(batch.x)
        if self.margins is None:
            cosines, labels = self.score(u, self.embed_pairs(self.seen)), batch.pair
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
