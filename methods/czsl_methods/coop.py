"""CoOp, as Nayak, Yu and Bach (ICLR 2023) apply it to pairs: the tokens of "a photo of" are trained.

Each attribute and each object is one frozen token, the mean of its name's tokens.
"""

import torch
from torch import Tensor, nn

from czsl_bench.api import Task
from czsl_methods.zero_shot import ZeroShot


class CoOp(ZeroShot):
    """CoOp: trains the prefix of the prompt, and keeps the names of the attributes and objects frozen."""

    class Config(ZeroShot.Config):
        """The hyperparameters of CoOp."""

        mean_tokens: bool = True
        """If true, each name is one token, which is the mean of its tokens.

        If false, each name keeps all its tokens.
        """

    version = 3
    config: Config

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.context = nn.Parameter(self.prefix.clone())

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.mean_tokens:
            return self.context, self.name_means()[:, None], torch.ones_like(self.name_lengths)
        return self.context, self.names, self.name_lengths
