"""Prepares a process for training, and restores its state afterwards."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from czsl_bench import devices, system
from czsl_bench.errors import UserError
from czsl_bench.launch import gpus
from czsl_bench.launch.isolation.global_state import FOR_TRAINING, restoring_globals, set_globals
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.system import keep_freed_memory

# An outer launcher, such as Slurm or MPI, may have set these variables, and Accelerate would obey them.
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
# NVIDIA's containers set the first. Only train.precision may turn TF32 on or off.
_TF32_OVERRIDES = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"


@contextmanager
def prepared_process(
    resources: TrialResources, keep_launcher: bool = False, is_users_process: bool = False
) -> Iterator[None]:
    """Sets the threads, the environment and torch's global settings that every seed trains with.

    Args:
        keep_launcher: Whether Accelerate obeys the launcher that started this process.
        is_users_process: Whether the process may be a user's own. Its allocator is then not changed, because the
            change cannot be undone.
    """
    with restoring_globals(), gpus.hidden(not resources.gpus), devices.prebuilt_kernels_only():
        for name in list(os.environ):
            if name.startswith(_INHERITED) and not keep_launcher:
                del os.environ[name]
        for name in _TF32_OVERRIDES:
            os.environ.pop(name, None)
        os.environ["OMP_NUM_THREADS"] = str(resources.threads)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if not is_users_process:
            keep_freed_memory()
        torch.set_num_threads(resources.threads)
        set_globals(FOR_TRAINING)
        yield


def require_linux(what: str) -> None:
    """Refuses, on other systems, what needs Ray or several ranks."""
    if not system.IS_LINUX:
        raise UserError(
            f"{what} works only on Linux. On Windows, run it inside WSL2 (`wsl --install`). On this system, "
            "`czsl-bench run` trains the seeds one after another, each in one process."
        )


def refuse_launcher(command: str) -> None:
    """Raises UserError if `command` was started by `accelerate launch` or `torchrun`.

    Slurm and its container hooks may also set RANK, so only variables that are specific to these launchers are checked.
    """
    for variable, launcher in (("ACCELERATE_DYNAMO_MODE", "accelerate launch"), ("TORCHELASTIC_RUN_ID", "torchrun")):
        if variable in os.environ:
            raise UserError(
                f"`{command}` starts its own processes, so it cannot work under `{launcher}`. Use `{launcher} -m "
                f"czsl_bench train ...` for one seed, or `czsl-bench {command}` by itself."
            )
