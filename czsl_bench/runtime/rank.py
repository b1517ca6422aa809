"""One of a seed's processes, joined to the others through Accelerate."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedDataParallelKwargs
from torch import distributed

Gathered = TypeVar("Gathered")


@dataclass(frozen=True)
class TrialResources:
    """What one trial has been given."""

    processes: int = 1
    threads: int = 1  # for each process
    gpus: float = 0.0
    gpu_ids: tuple[str, ...] = ()

    @property
    def uses_gpu(self) -> bool:
        return self.gpus > 0 and torch.cuda.is_available()


class Rank:
    def __init__(self, resources: TrialResources, precision: str = "fp32") -> None:
        self.resources = resources
        # A reused worker would otherwise keep the last trial's precision.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        self.accelerator = Accelerator(
            cpu=not resources.uses_gpu,
            mixed_precision=precision if precision in ("bf16", "fp16") else "no",
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        )
        self.index: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.device = torch.device("cuda", torch.cuda.current_device()) if resources.uses_gpu else torch.device("cpu")
        self.gpu_share = min(resources.gpus, 1.0) or 1.0
        if self.count != resources.processes:
            raise RuntimeError(f"Accelerate joined {self.count} processes, not {resources.processes}.")

    def gather(self, item: Gathered) -> list[Gathered]:
        items = [item] * self.count
        if self.count > 1:
            distributed.all_gather_object(items, item)
        return items

    def share_buffers(self, module: torch.nn.Module) -> None:
        """On CPUs each rank keeps BatchNorm statistics of its own. The first rank's are evaluated and saved."""
        if self.count > 1:
            saved = module.state_dict()
            for name, buffer in module.named_buffers():
                if name in saved:
                    distributed.broadcast(buffer, 0)


class LoneRank(Rank):
    """For scoring in one process. It leaves Accelerate's global state alone, which may be a caller's."""

    def __init__(self, resources: TrialResources) -> None:
        self.resources, self.index, self.count, self.gpu_share = resources, 0, 1, 1.0
        self.device = torch.device("cuda", torch.cuda.current_device()) if resources.uses_gpu else torch.device("cpu")
