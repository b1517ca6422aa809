"""Chooses block sizes from a device's memory. A CPU uses the simplest code and the same sizes on every machine."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

import torch

Item = TypeVar("Item")
_BYTES_AT_SCALE_ONE = 2_000_000_000
_LARGEST_SCALE = 6
_META_BYTES = 16_000_000_000
_simulated_gpu_memory: list[int] = []


class Memory(NamedTuple):
    """A device's free and total memory, in bytes."""

    free: int
    total: int


def memory(device: torch.device) -> Memory | None:
    """Returns a device's memory, or None for a CPU. All choices between CPU and GPU code paths use this."""
    if device.type == "cuda":
        return Memory(*torch.cuda.mem_get_info(device))
    if device.type == "meta":
        return Memory(_META_BYTES, _META_BYTES)
    return Memory(_simulated_gpu_memory[-1], _simulated_gpu_memory[-1]) if _simulated_gpu_memory else None


@contextmanager
def simulating_gpu(gpu_memory: int) -> Iterator[None]:
    """Makes the CPU use the code paths and block sizes of a GPU with `gpu_memory` bytes."""
    _simulated_gpu_memory.append(gpu_memory)
    try:
        yield
    finally:
        _simulated_gpu_memory.pop()


@contextmanager
def prebuilt_kernels_only() -> Iterator[None]:
    """Keeps torch from compiling kernels in eager mode, which needs a C compiler and Python's headers.

    For example, torch 2.14 sends a batched outer product on a GPU to Triton. `torch.compile` is not affected.
    """
    native = getattr(torch.backends, "python_native", None)  # older releases compile nothing in eager mode
    with ExitStack() as stack:
        for language in native.available_dsls if native else ():
            stack.enter_context(getattr(native, language).disabled())
        yield


def scale(device: torch.device) -> int:
    """Returns the factor by which each side of a block may grow: 1 on a CPU, 2 with 8 GB, and 6 with 80 GB.

    It uses the total memory, not the free memory, so that a seed's rounding does not depend on other jobs on the GPU.
    """
    found = memory(device)
    if found is None:
        return 1
    factor = math.isqrt(found.total // _BYTES_AT_SCALE_ONE)
    return min(max(factor, 1), _LARGEST_SCALE)


def within_memory(work: Callable[[int], Item], size: int, least: int) -> tuple[Item, int]:
    """Calls `work(size)`, and halves `size` down to `least` until it fits in memory.

    Returns the result and the size that was used.
    """
    while size > least:
        try:
            return work(size), size
        except torch.OutOfMemoryError:
            size = max(size // 2, least)
    return work(size), size


def prefetch(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yields the items, but requests each one `count` items early, so that its background work can start."""
    made: deque[Item] = deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    while made:
        yield made.popleft()
