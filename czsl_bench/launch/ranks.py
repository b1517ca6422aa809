"""Starts the processes of one seed, and connects them in a process group."""

import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed

from czsl_bench.launch.gpus import configure_nccl
from czsl_bench.launch.isolation.child_process import Child, Explain
from czsl_bench.launch.isolation.supervisor import Supervisor
from czsl_bench.launch.process import prepared_process, require_linux
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.system import CLEAN_START_METHOD, LOOPBACK_INTERFACE

Work = Callable[[TrialResources], None]
Launcher = Callable[[Work, Explain, TrialResources], str | None]
# Every seed imports these modules. They do not start CUDA, which a forked child could then not use.
PRELOADED = ["czsl_bench.launch.jobs", "torch._dynamo"]


def clean_start_method() -> str:
    """Returns the start method for children that inherit no imported method, threads or CUDA from this process."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    return CLEAN_START_METHOD


def launch(work: Work, explain: Explain, resources: TrialResources) -> str | None:
    """Runs `work` on every rank, and returns the first error message or None. A single rank runs in this process."""
    if resources.processes > 1:
        require_linux("Training a seed in several processes")
        return launch_under(Supervisor(explain, start_method=clean_start_method()), work, resources)
    try:
        with prepared_process(resources):
            work(resources)
    except (Exception, SystemExit) as error:
        return explain(error)
    return None


def launch_under(supervisor: Supervisor, work: Work, resources: TrialResources) -> str | None:
    """Works like `launch`, but even a single rank runs in a supervised child process."""
    with tempfile.TemporaryDirectory(prefix="czsl-ranks-") as scratch:
        main = functools.partial(_rank_main, work, resources, Path(scratch), dict(os.environ))
        return supervisor.run(main, resources.processes)


def _rank_main(work: Work, resources: TrialResources, scratch: Path, environment: dict[str, str], child: Child) -> None:
    for name in os.environ.keys() - environment.keys():  # a fork server keeps the variables from when it started
        del os.environ[name]
    os.environ.update(environment)
    with prepared_process(resources):
        if resources.processes > 1:
            _join(child.index, resources, scratch)
        work(resources)
        if resources.processes > 1:
            distributed.barrier()


def _join(index: int, resources: TrialResources, scratch: Path) -> None:
    count = str(resources.processes)
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE, NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE)
    if resources.uses_gpu:
        configure_nccl()
        torch.cuda.set_device(index)
    # Use a file store, because torch's TCP store listens on every network interface.
    store = distributed.FileStore(str(scratch / "store"), resources.processes)
    backend = "nccl" if resources.uses_gpu else "gloo"
    distributed.init_process_group(backend, store=store, rank=index, world_size=resources.processes)
