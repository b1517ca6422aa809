"""One seed's processes: starting them, joining them through Accelerate, and telling a bug from a loss."""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedDataParallelKwargs
from torch import distributed

from czsl_bench.training.allocator import keep_freed_memory

Item = TypeVar("Item")
# What a launcher above us, such as Slurm's or MPI's, may have set, and Accelerate would obey.
_INHERITED = (
    "ACCELERATE_",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "RANK",
    "WORLD_SIZE",
    "PMI_",
    "OMPI_COMM_",
    "MV2_COMM_",
    "MPI_LOCAL",
)
_PRELOADED = ["czsl_bench.training.seed", "torch._dynamo"]
_GRACE_SECONDS = 2


class RankLost(Exception):
    """A process was killed from outside. Unlike a bug, this is worth another try."""


@dataclass(frozen=True)
class Allotment:
    """What one trial has been given."""

    processes: int = 1
    threads: int = 1  # for each process
    gpus: float = 0.0
    gpu_ids: tuple[str, ...] = ()


class Rank:
    def __init__(self, allotment: Allotment, precision: str = "fp32") -> None:
        self.allotment = allotment
        # A reused worker would otherwise keep the last trial's precision.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        self.accelerator = Accelerator(
            cpu=not _uses_gpu(allotment),
            mixed_precision="no" if precision == "fp32" else precision,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        )
        self.index: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.device = torch.device("cuda", torch.cuda.current_device()) if _uses_gpu(allotment) else torch.device("cpu")
        self.gpu_share = min(allotment.gpus, 1.0)
        if self.count != allotment.processes:
            raise RuntimeError(f"Accelerate joined {self.count} processes, not {allotment.processes}.")

    def gather(self, item: Item) -> list[Item]:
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


def _uses_gpu(allotment: Allotment) -> bool:
    return allotment.gpus > 0 and torch.cuda.is_available()


@contextmanager
def prepared_process(allotment: Allotment) -> Iterator[None]:
    environment, threads = dict(os.environ), torch.get_num_threads()
    for name in environment:
        if name.startswith(_INHERITED):
            del os.environ[name]
    os.environ["OMP_NUM_THREADS"] = str(allotment.threads)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    keep_freed_memory()
    torch.set_num_threads(allotment.threads)
    torch.set_flush_denormal(True)  # weight decay drives dead weights there, where CPUs are slow
    torch.backends.cudnn.allow_tf32 = False
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
        os.environ.clear()
        os.environ.update(environment)


def launch(
    work: Callable[[Allotment], None], explain: Callable[[BaseException], str], allotment: Allotment
) -> str | None:
    """Runs `work` on every rank. Returns the first error, as `explain` words it, or None."""
    if allotment.processes == 1:
        try:
            with prepared_process(allotment):
                work(allotment)
        except (Exception, SystemExit) as error:
            return explain(error)
        return None

    multiprocessing.set_forkserver_preload(_PRELOADED)
    watched, held = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="czsl-ranks-") as scratch, watched, held:
        arguments = (work, explain, allotment, Path(scratch), watched, dict(os.environ))
        processes = torch.multiprocessing.start_processes(
            _rank_main, arguments, allotment.processes, join=False, start_method="forkserver"
        ).processes
        try:
            running = list(processes)
            while running and not any(process.exitcode for process in processes):
                wait([process.sentinel for process in running])
                running = [process for process in running if process.is_alive()]
            deadline = time.monotonic() + _GRACE_SECONDS
            for process in running:
                process.join(max(deadline - time.monotonic(), 0))
            codes = [process.exitcode or 0 for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = sorted(Path(scratch).glob("error-*"))
        # The partners of a killed rank fail too, with a broken connection that is no bug of theirs.
        if min(codes) < 0 or (any(codes) and (not errors or max(codes) > 1)):
            raise RankLost(f"A rank ended abruptly; the exit codes were {codes}.")
        return errors[0].read_text() if errors else None


def _rank_main(
    index: int,
    work: Callable[[Allotment], None],
    explain: Callable[[BaseException], str],
    allotment: Allotment,
    scratch: Path,
    parent: Connection,
    environment: dict[str, str],
) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    os.environ.update(environment)
    status = 2
    try:
        with prepared_process(allotment):
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            count = str(allotment.processes)
            os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
            if _uses_gpu(allotment):
                torch.cuda.set_device(index)
            # A file, because torch's TCP store listens on every interface.
            store = distributed.FileStore(str(scratch / "store"), allotment.processes)
            backend = "nccl" if _uses_gpu(allotment) else "gloo"
            distributed.init_process_group(backend, store=store, rank=index, world_size=allotment.processes)
            work(allotment)
            distributed.barrier()
        status = 0
    except (Exception, SystemExit) as error:
        (scratch / f"error-{time.monotonic_ns():020d}-{index}").write_text(explain(error))
        status = 1
    finally:
        os._exit(status)  # a process group with a missing member can hang an orderly exit


def _end_with(parent: Connection) -> None:
    wait([parent])
    os._exit(2)
