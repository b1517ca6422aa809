"""Reports the build of torch, the GPUs, the cores, the memory, the disk space and the support for file locks."""

import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from czsl_bench import system
from czsl_bench.config.settings import Paths
from czsl_bench.doctor import Finding
from czsl_bench.errors import format_size, pluralize
from czsl_bench.files import how_to_get_locks, nearest_folder
from czsl_bench.launch.gpus import survey
from czsl_bench.system import supports_locks, usable_cores, usable_memory
from czsl_bench.version import __version__

_LITTLE_MEMORY = 3_000_000_000  # enough for Ray and one trial
# Enough for ResNet-18's pooled features of all published datasets, but not for its feature maps.
_LITTLE_DISK = 5_000_000_000


def machine_findings(paths: Paths) -> Iterator[Finding]:
    """Yields the findings about this machine's software and hardware."""
    yield Finding("czsl-bench", f"{__version__}, on Python {platform.python_version()} and {platform.platform()}")
    if not system.IS_LINUX:
        advice = "`tune`, --processes and --address need Linux. On Windows, use WSL2 for them."
        yield Finding("Ray", "it is not used on this system, so `run` trains the seeds one after another", advice)
    found = survey()
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    driver = f"NVIDIA driver {found.driver}" if found.driver else "no NVIDIA driver found"
    yield Finding("torch", f"{torch.__version__}, {build}; {driver}")
    if found.fault:
        yield Finding("GPUs", f"None can be used, so the CPU does the work. {found.fault}", found.fix, fault=True)
    elif system.IS_MACOS:
        yield Finding("GPUs", "czsl-bench does not use Apple's GPU (MPS), so the CPU does the work")
    elif not found.gpus:
        yield Finding("GPUs", "none, so the CPU does the work")
    for index, gpu in enumerate(found.gpus):
        mode = "seeds can share it" if system.IS_LINUX else "one seed at a time"
        if gpu.exclusive:
            mode = "exclusive-process mode, so one seed at a time"
        yield Finding(f"GPU {index}", f"{gpu.name}, {format_size(gpu.memory)}; {mode}")
    yield Finding("cores", f"{pluralize(usable_cores(), 'core')} usable")
    memory = usable_memory()
    fix = "Close other programs, or ask for a larger job." if memory < _LITTLE_MEMORY else None
    yield Finding("memory", f"{format_size(memory)} usable", fix)
    cache = paths.cache.absolute()
    free = shutil.disk_usage(nearest_folder(cache)).free
    fix = "Set paths.cache to a larger disk, or see `czsl-bench cache`." if free < _LITTLE_DISK else None
    yield Finding("cache disk", f"{format_size(free)} free for {cache}", fix)
    yield _locks(paths.runs, "paths.runs")
    yield _locks(paths.cache, "paths.cache")


def _locks(folder: Path, setting: str) -> Finding:
    subject = f"locks in {setting}"
    if supports_locks(nearest_folder(folder)):
        return Finding(subject, f"they work in {folder.absolute()}")
    found = f"the file system of {folder.absolute()} does not support locks, so nothing can be trained"
    return Finding(subject, found, how_to_get_locks(setting), fault=True)
