"""CSP: Nayak, Yu and Bach, "Learning to Compose Soft Prompts for Compositional Zero-Shot Learning", ICLR 2023.

Each attribute and each object is one trainable token, which starts as the mean of its name's tokens.
"""

import torch
from pydantic import Field
from torch import Tensor, nn

from czsl_bench.api import Task
from czsl_methods.zero_shot import ZeroShot


class CSP(ZeroShot):
    """CSP: trains one prompt token for each attribute and each object."""

    class Config(ZeroShot.Config):
        """The hyperparameters of CSP."""

        dropout: float = Field(0.3, ge=0, lt=1)
        """The dropout probability on the trainable attribute and object tokens."""

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.tokens = nn.Parameter(self.name_means())
        self.dropout = nn.Dropout(config.dropout)

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.prefix, self.dropout(self.tokens)[:, None], torch.ones_like(self.name_lengths)
