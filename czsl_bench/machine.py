"""What this machine lets a process use."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_limit(name: str) -> list[int]:
    """A container's limit, which the usual counts of cores and memory do not show."""
    path = _CGROUP / name
    words = path.read_text().split() if path.exists() else ["max"]
    return [] if words[0] == "max" else [int(word) for word in words]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_limit("cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def usable_memory() -> int:
    return min([psutil.virtual_memory().available, *_cgroup_limit("memory.max")])
