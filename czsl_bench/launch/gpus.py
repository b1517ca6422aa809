"""Finds out which of this machine's GPUs torch can use, without starting CUDA in this process."""

import functools
import logging
import os
import re
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from czsl_bench import system
from czsl_bench.launch.isolation.child_process import Child
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor

log = logging.getLogger(__name__)
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_LEAST_DRIVERS = {13: 580, 12: 525}  # by CUDA's major version, from NVIDIA's release notes
_WHERE_BUILDS_ARE = "https://pytorch.org/get-started/locally"
_SECONDS_TO_ANSWER = 60


@dataclass(frozen=True)
class Gpu:
    """One GPU. Its memory is in bytes."""

    name: str
    memory: int
    exclusive: bool = False  # whether its compute mode allows only one process at a time


@dataclass(frozen=True)
class Survey:
    """The usable GPUs of a machine, or the reason why its GPUs cannot be used."""

    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    fault: str | None = None  # why the GPUs cannot be used, although there are some
    fix: str | None = None


@functools.cache
def survey() -> Survey:
    """Inspects the GPUs in a child process, because after CUDA has started, forked processes cannot use it."""
    if system.START_METHOD != "fork":
        return _inspect_in_this_process()
    answers: list[Survey] = []

    def answer(child: Child) -> None:
        if not torch.cuda._is_in_bad_fork():
            child.send(_inspect())

    try:
        fault = Supervisor(repr, _SECONDS_TO_ANSWER, Path(os.devnull), answers.append).run(answer)
    except ProcessLost as lost:
        fault = str(lost)
    if fault:
        return _without_cuda(fault)
    return answers[0] if answers else _inspect()  # this process has started CUDA already


def _inspect_in_this_process() -> Survey:
    try:
        return _inspect()
    except RuntimeError as error:
        return _without_cuda(repr(error))


def _without_cuda(fault: str) -> Survey:
    return Survey(fault=f"CUDA did not start: {fault.splitlines()[-1]}", fix="See whether `nvidia-smi` works.")


@functools.cache
def usable() -> tuple[Gpu, ...]:
    """Returns the usable GPUs. If there are GPUs but none can be used, it warns once and gives the reason."""
    found = survey()
    if found.fault:
        log.warning(f"The CPU does the work. {found.fault} {found.fix}")
    return found.gpus


def first_device() -> torch.device:
    """Returns the first usable GPU, or the CPU if there is none."""
    return torch.device("cuda", 0) if usable() else torch.device("cpu")


@contextmanager
def hidden(hide: bool = True) -> Iterator[None]:
    """Hides the GPUs during work on the CPU, where even a step of Adam would otherwise create a CUDA context."""
    before = os.environ.get(_VISIBLE)
    if hide:
        os.environ[_VISIBLE] = system.NO_GPUS
    try:
        yield
    finally:
        os.environ.pop(_VISIBLE, None)
        if before is not None:
            os.environ[_VISIBLE] = before


def configure_nccl() -> None:
    """Sets what `accelerate launch` sets for several RTX 40 GPUs with an old driver. Call it before NCCL starts."""
    from accelerate.utils import check_cuda_p2p_ib_support  # slow to import, and only ranks need it

    if not check_cuda_p2p_ib_support():
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _inspect() -> Survey:
    listed = _listed_by_the_driver()
    driver = listed[0][1] if listed else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counted, available = torch.cuda.device_count(), torch.cuda.is_available()
        if not available:
            unseen = driver and not torch.version.cuda and os.environ.get(_VISIBLE) not in ("", "-1")
            reason = str(caught[-1].message) if caught else ""
            if counted or unseen:
                return Survey((), driver, *_why_unavailable(driver, reason))
            return Survey((), driver)
        found = [torch.cuda.get_device_properties(index) for index in range(counted)]
    for gpu in found:
        if not _has_kernels_for(gpu.major, gpu.minor):
            fault = f"This build of torch has no kernels for the {gpu.name} (sm_{gpu.major}{gpu.minor})."
            return Survey((), driver, fault, f"Install one that has ({_WHERE_BUILDS_ARE}), or set {_VISIBLE}.")
    exclusive = {uuid.removeprefix("GPU-") for uuid, _, mode in listed if mode.startswith("Exclusive")}
    return Survey(tuple(Gpu(gpu.name, gpu.total_memory, str(gpu.uuid) in exclusive) for gpu in found), driver)


def _listed_by_the_driver() -> list[list[str]]:
    """Returns each GPU's uuid, driver version and compute mode. torch provides only the uuid."""
    command = ["nvidia-smi", "--query-gpu=uuid,driver_version,compute_mode", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout
        return [row for line in listing.splitlines() if len(row := line.split(", ")) == 3]
    return []


def _why_unavailable(driver: str | None, reason: str) -> tuple[str, str]:
    """Returns the reason why CUDA is not available, and the fix."""
    branch = int(driver.partition(".")[0]) if driver else None
    fitting = [cuda for cuda, least in _LEAST_DRIVERS.items() if branch is None or branch >= least]
    built = int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
    if built is None:
        fault = "This build of torch has no CUDA."
    elif (branch and branch < _LEAST_DRIVERS.get(built, 0)) or "too old" in reason:
        fault = f"The NVIDIA driver{f', {driver},' if driver else ''} is too old for torch's CUDA {torch.version.cuda}."
        fitting = [cuda for cuda in fitting if cuda < built]
    else:
        return (
            f"torch cannot start CUDA. {reason.partition(' (Triggered')[0]}".strip(),
            "See whether `nvidia-smi` works.",
        )
    if not fitting:
        return fault, "Update the driver."
    return fault, f"Install torch and torchvision as built for CUDA {max(fitting)}.x: {_WHERE_BUILDS_ARE}"


def _has_kernels_for(major: int, minor: int) -> bool:
    """Returns whether this build of torch can run on a GPU with this compute capability.

    Compiled kernels also run on later GPUs of the same major version, and PTX runs on all later GPUs.
    """
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(their_major), int(their_minor)) <= (major, minor) and (kind == "compute" or int(their_major) == major)
        for kind, their_major, their_minor in built
    )
