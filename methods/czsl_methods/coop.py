"""CoOp, as Nayak, Yu and Bach (ICLR 2023) apply it to pairs: the tokens of "a photo of" are trained.

Each attribute and each object is one frozen token, the mean of its name's tokens.
"""

import torch
from torch import Tensor, nn

from czsl_bench.api import Task
from czsl_methods.zero_shot import ZeroShot


class CoOp(ZeroShot):
    class Config(ZeroShot.Config):
        mean_tokens: bool = True  # or each name keeps all its tokens

    version = 3
    config: Config

    def __init__(self, task: Task, config: Config) -> None:
        super().__init__(task, config)
        self.context = nn.Parameter(self.prefix.clone())

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.mean_tokens:
            return self.context, self.name_means()[:, None], torch.ones_like(self.name_lengths)
        return self.context, self.names, self.name_lengths
