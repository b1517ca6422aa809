"""Zero-shot prompting of a frozen vision-language model, as in Nayak, Yu and Bach, ICLR 2023.

The score is the cosine of the image and "a photo of ATTRIBUTE OBJECT". CoOp and CSP train parts of that prompt.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from czsl_bench.api import AddedLater, Batch, Dropping, Method, Needs, OpenWorldOnly, Prompts, SpeedOnly, Task, as_words
from czsl_bench.layers import feasibility, feasibility_thresholds


class ZeroShot(Method):
    """Zero-shot prompting of a frozen vision-language model. It is also the base class of the other prompt methods."""

    class Config(Method.Config):
        """The hyperparameters of ZeroShot."""

        thresholds: Annotated[NonNegativeInt | Literal["authors"], OpenWorldOnly()] = "authors"
        """The number of open-world feasibility thresholds that are tried on val, at quantiles of the feasibility.

        `"authors"` tries the authors' 50 evenly spaced thresholds, and `0` tries none.
        """
        wording: Annotated[dict[str, str], AddedLater()] = Field(default_factory=dict)
        """Replacement words for some names in the prompts, such as `{ "boots ankle" = "ankle boots" }`."""
        chunk: Annotated[PositiveInt | Literal["auto"], SpeedOnly()] = "auto"
        """The number of prompts that are encoded together. `"auto"` chooses it from the device's memory."""
        kept_prompts: Annotated[NonNegativeInt | Literal["auto"], SpeedOnly()] = "auto"
        """The number of prompts whose activations are kept for the backward pass; the others are recomputed.

        `"auto"` chooses it from the device's memory.
        """

    needs = Needs(text=True)
    version = 2
    dropped_score = -1.0  # the score of a pair that a threshold rules out
    config: Config
    prefix: Tensor  # [tokens, width]
    names: Tensor  # [attrs + objs, tokens, width], padded with zeros
    name_lengths: Tensor
    feasible: Tensor

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        assert task.text is not None
        self.text = task.text
        wording = {as_words(name): words for name, words in config.wording.items()}
        spelt = [as_words(name) for name in (*task.attrs, *task.objs)]
        names = [self.text.token_vectors(wording.get(words, words)) for words in spelt]
        self.register_buffer("prefix", self.text.token_vectors("a photo of", opening=True), persistent=False)
        self.register_buffer("names", pad_sequence(names, batch_first=True), persistent=False)
        self.register_buffer("name_lengths", torch.tensor([len(name) for name in names]), persistent=False)
        self.register_buffer("feasible", feasibility(task.attr_vectors, task.obj_vectors, task.seen), persistent=False)

    def name_means(self) -> Tensor:
        """Returns the [attrs + objs, width] means of each name's token vectors."""
        return self.names.sum(1) / self.name_lengths[:, None].to(self.names)

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the token vectors of the prefix and of the names, and the names' lengths. Subclasses override it."""
        return self.prefix, self.names, self.name_lengths

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        cosines = self.score(self.embed_images(batch.x), self.embed_pairs(self.seen))
        return {"ce": F.cross_entropy(self.text.logit_scale * cosines, batch.pair)}

    def embed_images(self, x: Tensor) -> Any:
        return F.normalize(x, dim=1)

    def embed_pairs(self, pairs: Tensor) -> Any:
        return F.normalize(self.encode(pairs, *self.prompt_parts()), dim=1)

    def encode(self, pairs: Tensor, prefix: Tensor, names: Tensor, lengths: Tensor) -> Tensor:
        """Returns the text features of the prompts "PREFIX ATTRIBUTE OBJECT" for [P, 2] pairs."""
        return self.text.encode_prompts(self.prompts(prefix, self.attrs_and_objs(names, lengths), pairs))

    def attrs_and_objs(self, names: Tensor, lengths: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Splits the names and their lengths into those of the attributes and those of the objects."""
        attrs = len(self.task.attrs)
        return [(names[:attrs], lengths[:attrs]), (names[attrs:], lengths[attrs:])]

    def prompts(self, prefix: Tensor, parts: Sequence[tuple[Tensor, Tensor]], rows: Tensor | None = None) -> Prompts:
        """Returns Prompts with this method's settings for `chunk` and `kept_prompts`.

        Without `rows`, there is one prompt for each name of the first part, which uses the first name of every other
        part.
        """
        if rows is None:
            rows = F.pad(torch.arange(len(parts[0][0]), device=prefix.device)[:, None], (0, len(parts) - 1))
        chunk = self.config.chunk
        kept = self.config.kept_prompts
        return Prompts(prefix, parts, rows, None if chunk == "auto" else chunk, None if kept == "auto" else kept)

    def options(self) -> Sequence[float]:
        return feasibility_thresholds(self.feasible, self.config.thresholds) if self.task.world == "open" else ()

    def dropping(self) -> Dropping:
        return Dropping(self.feasible, self.dropped_score)
