"""CoOp, as Nayak, Yu and Bach (ICLR 2023) apply it to pairs: the tokens of "a photo of" are trained."""

from torch import Tensor, nn

from czsl_bench.api import Task
from czsl_methods.zero_shot import ZeroShot


class CoOp(ZeroShot):
    def __init__(self, task: Task, config: ZeroShot.Config) -> None:
        super().__init__(task, config)
        self.context = nn.Parameter(self.prefix.clone())

    def prompt_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.context, self.names, self.name_lengths
