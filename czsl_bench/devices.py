"""What the path from files to scores asks of a device. A CPU takes the plainest course, and the same sizes anywhere."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

import torch

Item = TypeVar("Item")
_BYTES_FOR_PLAIN_SIZES = 2_000_000_000
_LARGEST_SCALE = 6
_META_BYTES = 16_000_000_000
_stood_for: list[int] = []


class Memory(NamedTuple):
    free: int
    total: int


def memory(device: torch.device) -> Memory | None:
    """None for a CPU. Every choice between a CPU's course and a GPU's is made from this."""
    if device.type == "cuda":
        return Memory(*torch.cuda.mem_get_info(device))
    if device.type == "meta":
        return Memory(_META_BYTES, _META_BYTES)
    return Memory(_stood_for[-1], _stood_for[-1]) if _stood_for else None


@contextmanager
def standing_for(gpu_memory: int) -> Iterator[None]:
    """The CPU takes the course, and the sizes, of a GPU with so many bytes."""
    _stood_for.append(gpu_memory)
    try:
        yield
    finally:
        _stood_for.pop()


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
    """By how much each side of a block of work may grow: 1 on a CPU, 2 with 8 GB, 6 with 80 GB.

    It goes by the whole memory, not by what is free, so that a seed's rounding does not depend on its neighbours.
    """
    found = memory(device)
    return min(max(math.isqrt(found.total // _BYTES_FOR_PLAIN_SIZES), 1), _LARGEST_SCALE) if found else 1


def within_memory(work: Callable[[int], Item], size: int, least: int) -> tuple[Item, int]:
    """Halves `size` until the work fits in the device. Returns its result, and the size that it took."""
    while size > least:
        try:
            return work(size), size
        except torch.OutOfMemoryError:
            size = max(size // 2, least)
    return work(size), size


def ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Makes each item `count` places before it is used, so that any work which that starts is under way."""
    made: deque[Item] = deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    while made:
        yield made.popleft()
