"""Decides which resources a trial requests, and checks that a machine can provide them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from czsl_bench import system
from czsl_bench.errors import UserError, format_size, pluralize
from czsl_bench.launch.gpus import Gpu, usable
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT
from czsl_bench.launch.memory import PROCESS_BYTES, MemoryEstimate, Room
from czsl_bench.launch.process import require_linux
from czsl_bench.system import usable_cores, usable_memory

_MOST_THREADS_FOR_A_GPU = 8
_MOST_TRIALS_ON_A_GPU = 8
_SHARE_OF_A_GPU_FOR_TRIALS = 2 / 3  # the rest is for the trials' copies of the feature banks
_GPU_BYTES_OF_A_PROCESS = 1_000_000_000  # CUDA's context, and the blocks of scores
_CORES_TO_DECODE = 4  # for a trial that reads images, not a bank


@dataclass(frozen=True)
class Node:
    """The resources of one machine. Memory is in bytes."""

    cores: float
    gpus: float
    memory: float
    gpu_memory: float = math.inf  # the memory of its smallest GPU, if torch can see one
    exclusive: bool = False  # whether one of its GPUs allows only one process at a time

    @classmethod
    def local(cls, with_gpus: bool = True) -> "Node":
        """Returns the resources of this machine."""
        return cls(usable_cores(), 0, usable_memory()).with_gpus(usable() if with_gpus else ())

    def with_gpus(self, found: Sequence[Gpu]) -> "Node":
        """Returns a copy of this node with the given GPUs."""
        smallest = min((gpu.memory for gpu in found), default=math.inf)
        return replace(self, gpus=len(found), gpu_memory=smallest, exclusive=any(gpu.exclusive for gpu in found))


@dataclass(frozen=True)
class ResourceOptions:
    """The command line's options for resources. A value of None means that the harness chooses."""

    processes: int = 1
    cpus_per_trial: int | None = None
    gpus_per_trial: float | None = None
    address: str | None = None
    stall_timeout: float | None = None
    no_ray: bool = False

    def __post_init__(self) -> None:
        if self.address and self.no_ray:
            raise UserError("--address joins a Ray cluster, so it cannot be used with --no-ray. Leave one of them out.")
        if self.address:
            require_linux("Joining a Ray cluster")
        if self.processes > 1:
            require_linux("Training a seed in several processes")

    @property
    def uses_ray(self) -> bool:
        return system.IS_LINUX and not self.no_ray

    @property
    def on_cpus(self) -> bool:
        return self.gpus_per_trial == 0

    @property
    def timeout(self) -> float:
        return self.stall_timeout or STALL_TIMEOUT


@dataclass(frozen=True)
class ResourceRequest:
    """The resources that one trial requests, for all of its processes together."""

    processes: int
    cores: int
    gpus: float
    memory: int
    timeout: float = STALL_TIMEOUT
    # The request for a retry on a whole GPU, if a GPU that we chose to share runs out of memory.
    alone: "ResourceRequest | None" = None

    def fits(self, node: Node) -> bool:
        return self.cores <= node.cores and self.gpus <= node.gpus and self.memory <= node.memory


def base_request(options: ResourceOptions, nodes: Sequence[Node]) -> ResourceRequest:
    """Returns the cores and GPUs of each trial, without its memory.

    By default, a rank on a CPU gets one core, so that its rounding does not depend on the rest of the sweep.
    """
    processes = options.processes
    most_gpus = max(node.gpus for node in nodes)
    gpus = options.gpus_per_trial
    if gpus is None:
        gpus = processes if most_gpus else 0
    shares_a_gpu = processes == 1 and 0.01 <= gpus < 1
    if gpus and gpus != processes and not shares_a_gpu:
        raise UserError(
            f"--gpus-per-trial {gpus:g} does not go with --processes {processes}. Each process uses one GPU, so "
            "give as many GPUs as processes. A single process can also have a fraction from 0.01 to 1. Give 0 to "
            "train on CPUs."
        )
    if gpus > most_gpus:
        raise UserError(
            f"A trial asks for {gpus:g} of a machine's GPUs, but none has more than {most_gpus:g}. "
            "Lower --processes or --gpus-per-trial; 0 trains on CPUs."
        )
    able = [node for node in nodes if node.gpus >= gpus]
    if 0 < gpus < 1 and any(node.exclusive for node in able):
        raise UserError("A GPU in exclusive-process mode cannot be shared. Leave --gpus-per-trial out.")
    threads = min(int(node.cores * (gpus + 0.001) / node.gpus / processes) for node in able) if gpus else 1
    cores = options.cpus_per_trial or processes * min(max(threads, 1), _MOST_THREADS_FOR_A_GPU)
    if cores < processes:
        raise UserError(f"--cpus-per-trial {cores} is too few for {processes} processes. Give each at least one core.")
    most_cores = max(node.cores for node in able)
    if cores > most_cores:
        raise UserError(
            f"A trial asks for {pluralize(cores, 'core')} on one machine, but none has more than {most_cores:g}. "
            "Lower --processes or --cpus-per-trial."
        )
    return ResourceRequest(processes, cores, gpus, 0, options.timeout)


def room_on_gpu(memory: float, share: float = 1.0) -> Room:
    """Returns the memory for a model that gets the fraction `share` of a GPU with `memory` bytes."""
    return Room(memory * min(share, 1) - _GPU_BYTES_OF_A_PROCESS, int(memory) if math.isfinite(memory) else None)


def room_for(request: ResourceRequest, nodes: Sequence[Node]) -> Room:
    """Returns the memory for one rank's model. Ray may give a trial any GPU, so the smallest GPU is the limit."""
    able = [node for node in nodes if request.fits(node)]
    if request.gpus:
        return room_on_gpu(min(node.gpu_memory for node in able), request.gpus)
    return Room(max(node.memory for node in able) / request.processes - PROCESS_BYTES)


def too_large(title: str, need: float, have: float, kind: str, fix: str) -> str:
    """Returns the message for a trial that needs more memory than it can have."""
    return (
        f"Training {title} needs about {format_size(need)} of {kind}, and a trial can have "
        f"{format_size(max(have, 0))}. {fix}"
    )


def with_memory(
    request: ResourceRequest, estimate: MemoryEstimate, nodes: Sequence[Node], title: str
) -> ResourceRequest:
    """Adds the estimated memory to a request. Raises UserError if no node has that much."""
    able = [node for node in nodes if request.fits(node)]
    needed = request.processes * (PROCESS_BYTES + (estimate.embeddings if request.gpus else estimate.memory))
    most = max(node.memory for node in able)
    if needed > most:
        raise UserError(too_large(title, needed, most, "memory", estimate.fix))
    if request.gpus:
        on_gpu = room_for(request, nodes).size
        if estimate.memory > max(on_gpu, 0):
            raise UserError(too_large(title, estimate.memory, on_gpu, "GPU memory", estimate.fix))
    # Trials with equal requests can reuse a worker. So every trial that fits in its cores' share of the memory requests
    # exactly that share.
    fair_share = min(node.memory * request.cores / node.cores for node in able) * 0.9
    return replace(request, memory=int(max(needed, fair_share)))


def gpu_share(options: ResourceOptions, nodes: Sequence[Node], model_bytes: int, decodes: bool, trials: int) -> float:
    """Returns the fraction of a GPU for each trial, or 1 if GPUs are not shared automatically.

    `trials` is the number of trials that the command could run at once.
    """
    with_gpus = [node for node in nodes if node.gpus]
    smallest = min((node.gpu_memory for node in with_gpus), default=math.inf)
    if options.gpus_per_trial is not None or options.processes > 1 or not model_bytes or smallest == math.inf:
        return 1
    if any(node.exclusive for node in with_gpus):
        return 1
    cores = options.cpus_per_trial or (_CORES_TO_DECODE if decodes else 1)
    together = min(
        _SHARE_OF_A_GPU_FOR_TRIALS * smallest // (_GPU_BYTES_OF_A_PROCESS + model_bytes),
        min(node.cores // (cores * node.gpus) for node in with_gpus),
        math.ceil(trials / sum(node.gpus for node in with_gpus)),  # Ray fills one GPU before it uses the next
        _MOST_TRIALS_ON_A_GPU,
    )
    return 1000 // max(together, 1) / 1000
