"""Reads the options that `accelerate launch` or `torchrun` has passed to this process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import distributed

from czsl_bench.errors import UserError
from czsl_bench.launch.gpus import configure_nccl, usable
from czsl_bench.launch.process import require_linux
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.system import usable_cores

_MOST_THREADS_FOR_A_GPU = 8
_LONGEST_WAIT = timedelta(days=1)  # ranks may have to wait while another command builds their feature bank
_SHARDING = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "PARALLELISM_CONFIG": "sharding"}


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1", "yes")


def _launcher_set(*names: str) -> bool:
    """Returns whether the launcher set one of these variables, rather than inheriting it from the user's shell."""
    inherited: dict[str, str] = {}
    with suppress(psutil.Error):
        inherited = psutil.Process(os.getppid()).environ()
    return any(os.environ.get(name) not in (None, inherited.get(name)) for name in names)


@dataclass(frozen=True)
class ExternalLaunch:
    """This process's place among the ranks that a launcher has started. The default is a single process."""

    index: int = 0
    processes: int = 1
    on_this_node: int = 1
    cpu: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # the launcher's options, translated into our settings

    @classmethod
    def of_this_process(cls) -> "ExternalLaunch":
        """Reads the launcher's environment variables. Raises UserError for options that are not supported."""
        given = os.environ
        for key, name in _SHARDING.items():
            if _is_on(f"ACCELERATE_USE_{key}"):
                raise UserError(f"czsl-bench keeps a whole model on each device. Launch it without {name}.")
        if given.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") != "1":
            raise UserError("train.batch_size is the whole batch. To accumulate it, set train.micro_batch instead.")
        if "ACCELERATE_USE_CPU" in given and "WORLD_SIZE" not in given and _launcher_set("MASTER_ADDR", "MASTER_PORT"):
            raise UserError(
                "`accelerate launch` was asked for several processes, but started only one. Add --multi_gpu and "
                "leave out --cpu, on CPUs too; or use torchrun."
            )
        settings: dict[str, Any] = {}
        if (precision := given.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
            settings["train.precision"] = precision
        if given.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
            settings["train.compile"] = True
        ranks = given if "LOCAL_RANK" in given else dict[str, str]()
        index = int(ranks.get("RANK", 0))
        processes = int(ranks.get("WORLD_SIZE", 1))
        on_this_node = int(ranks.get("LOCAL_WORLD_SIZE", 1))
        if processes > 1:
            require_linux("Training a seed in several processes")
        return cls(index, processes, on_this_node, _is_on("ACCELERATE_USE_CPU"), settings)

    @property
    def cores(self) -> int:
        """The number of cores for each rank on this node."""
        return max(usable_cores() // self.on_this_node, 1)

    def resources(self, threads: int | None, cpu: bool) -> TrialResources:
        """Returns the same resources as `run` would.

        By default, a rank on a CPU has one thread, so that its rounding is the same on every machine.
        """
        if cpu or self.cpu or not usable():
            return TrialResources(self.processes, threads or 1)
        gpus = len(usable())
        if self.on_this_node > gpus:
            raise UserError(
                f"{self.on_this_node} processes were started here, for {gpus} GPUs. Start fewer, or give --cpu."
            )
        return TrialResources(self.processes, threads or min(self.cores, _MOST_THREADS_FOR_A_GPU), self.processes)

    @contextmanager
    def joined(self, resources: TrialResources) -> Iterator[None]:
        """Joins the launcher's other ranks.

        The launcher's variables are hidden meanwhile, so that its options act only through `settings`, which are
        recorded.
        """
        options = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}
        try:
            if self.processes > 1:
                if resources.uses_gpu:
                    configure_nccl()
                    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
                distributed.init_process_group("nccl" if resources.uses_gpu else "gloo", timeout=_LONGEST_WAIT)
            yield
            if self.processes > 1:
                distributed.destroy_process_group()
        finally:
            os.environ.update(options)
