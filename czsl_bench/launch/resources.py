"""What a trial asks of a machine, and whether any machine can give it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from czsl_bench import system
from czsl_bench.errors import UserError, count, size
from czsl_bench.launch.gpus import Gpu, usable
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT
from czsl_bench.launch.memory import PROCESS_BYTES, MemoryEstimate, Room
from czsl_bench.launch.process import require_linux
from czsl_bench.system import usable_cores, usable_memory

_MOST_THREADS_FOR_A_GPU = 8
_MOST_TRIALS_ON_A_GPU = 8
_SHARE_OF_A_GPU_FOR_TRIALS = 2 / 3  # the rest is for their copies of the banks
_GPU_BYTES_OF_A_PROCESS = 1_000_000_000  # CUDA's context, and the blocks of scores
_CORES_TO_DECODE = 4  # for a trial that reads images, not a bank


@dataclass(frozen=True)
class Node:
    cores: float
    gpus: float
    memory: float
    gpu_memory: float = math.inf  # of its smallest GPU, where torch can see one
    exclusive: bool = False  # whether one of its GPUs admits a single process

    @classmethod
    def local(cls, with_gpus: bool = True) -> "Node":
        return cls(usable_cores(), 0, usable_memory()).having(usable() if with_gpus else ())

    def having(self, found: Sequence[Gpu]) -> "Node":
        smallest = min((gpu.memory for gpu in found), default=math.inf)
        return replace(self, gpus=len(found), gpu_memory=smallest, exclusive=any(gpu.exclusive for gpu in found))


@dataclass(frozen=True)
class ResourceOptions:
    """From the command line. None leaves the choice to us."""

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
    processes: int
    cores: int
    gpus: float
    memory: int
    timeout: float = STALL_TIMEOUT
    alone: "ResourceRequest | None" = None  # for another try, if we chose to share a GPU and it ran out of memory

    def fits(self, node: Node) -> bool:
        return self.cores <= node.cores and self.gpus <= node.gpus and self.memory <= node.memory


def base_request(options: ResourceOptions, nodes: Sequence[Node]) -> ResourceRequest:
    """Cores and GPUs for each trial. On CPUs a rank gets one core: its rounding then never depends on the sweep."""
    processes, most_gpus = options.processes, max(node.gpus for node in nodes)
    gpus = options.gpus_per_trial if options.gpus_per_trial is not None else processes if most_gpus else 0
    if gpus and gpus != processes and not (processes == 1 and 0.01 <= gpus < 1):
        raise UserError(
            f"--gpus-per-trial {gpus:g} does not go with --processes {processes}. A process takes one GPU: give as "
            "many GPUs as processes, or to one process a fraction from 0.01 to 1, or 0 to train on CPUs."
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
    if cores > (most_cores := max(node.cores for node in able)):
        raise UserError(
            f"A trial asks for {count(cores, 'core')} on one machine, but none has more than {most_cores:g}. "
            "Lower --processes or --cpus-per-trial."
        )
    return ResourceRequest(processes, cores, gpus, 0, options.timeout)


def room_on_gpu(memory: float, share: float = 1.0) -> Room:
    return Room(memory * min(share, 1) - _GPU_BYTES_OF_A_PROCESS, int(memory) if math.isfinite(memory) else None)


def room_for(request: ResourceRequest, nodes: Sequence[Node]) -> Room:
    """Ray knows the nodes' memory, but may give a trial any GPU."""
    able = [node for node in nodes if request.fits(node)]
    if request.gpus:
        return room_on_gpu(min(node.gpu_memory for node in able), request.gpus)
    return Room(max(node.memory for node in able) / request.processes - PROCESS_BYTES)


def too_large(title: str, need: float, have: float, kind: str, cure: str) -> str:
    return f"Training {title} needs about {size(need)} of {kind}, and a trial can have {size(max(have, 0))}. {cure}"


def with_memory(
    request: ResourceRequest, estimate: MemoryEstimate, nodes: Sequence[Node], title: str
) -> ResourceRequest:
    able = [node for node in nodes if request.fits(node)]
    needed = request.processes * (PROCESS_BYTES + (estimate.embeddings if request.gpus else estimate.memory))
    if needed > (most := max(node.memory for node in able)):
        raise UserError(too_large(title, needed, most, "memory", estimate.cure))
    if request.gpus and estimate.memory > max(on_gpu := room_for(request, nodes).size, 0):
        raise UserError(too_large(title, estimate.memory, on_gpu, "GPU memory", estimate.cure))
    # Trials that ask alike can reuse one worker, so all that fit in a core's share of the memory ask for just that.
    fair_share = min(node.memory * request.cores / node.cores for node in able) * 0.9
    return replace(request, memory=int(max(needed, fair_share)))


def gpu_share(options: ResourceOptions, nodes: Sequence[Node], model_bytes: int, decodes: bool, trials: int) -> float:
    """The part of a GPU for a trial, where the choice is ours. `trials` is how many the command could run at once."""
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
