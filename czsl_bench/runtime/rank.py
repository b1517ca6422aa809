"""A rank is one of the processes that train a seed together. Accelerate connects them."""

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
    """The processes, threads and GPUs that one trial may use."""

    processes: int = 1
    threads: int = 1  # for each process
    gpus: float = 0.0
    gpu_ids: tuple[str, ...] = ()

    @property
    def uses_gpu(self) -> bool:
        return self.gpus > 0 and torch.cuda.is_available()


class Rank:
    """One process of a seed, with its device and its connection to the other processes."""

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
        """Returns the items of all ranks, in rank order. Every rank must call it."""
        items = [item] * self.count
        if self.count > 1:
            distributed.all_gather_object(items, item)
        return items

    def share_buffers(self, module: torch.nn.Module) -> None:
        """Copies the first rank's buffers to all ranks. On CPUs, each rank has its own BatchNorm statistics."""
        if self.count > 1:
            saved = module.state_dict()
            for name, buffer in module.named_buffers():
                if name in saved:
                    distributed.broadcast(buffer, 0)


class LoneRank(Rank):
    """A rank for scoring in one process. It does not touch Accelerate's global state, which the caller may be using."""

    def __init__(self, resources: TrialResources) -> None:
        self.resources = resources
        self.index = 0
        self.count = 1
        self.gpu_share = 1.0
        self.device = torch.device("cuda", torch.cuda.current_device()) if resources.uses_gpu else torch.device("cpu")
