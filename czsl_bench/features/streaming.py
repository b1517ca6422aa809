"""Prefetches batches to a device. Threads fill buffers on the host, which are pinned if the device is a GPU."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import torch
from torch import Tensor

_BYTES_AHEAD = 128_000_000
_MOST_BATCHES_AHEAD = 16
_COPIES_UNDER_WAY = 3


class Staged(NamedTuple):
    """One batch: its buffers, and the tasks that will fill them."""

    buffers: list[dict[str, Tensor]]
    tasks: list[Callable[[], object]]


def buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an empty host tensor to copy to `device`. torch does not reuse pinned memory until a copy has ended."""
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def stream(batches: Iterable[Staged], pool: Executor, device: torch.device) -> Iterator[list[dict[str, Tensor]]]:
    """Yields each batch's buffers on the device, and fills later batches in the background.

    Only the caller's thread calls CUDA, on its own stream, so each copy is ordered before the step that uses it.
    """
    dropped = threading.Event()
    filling: deque[tuple[list[dict[str, Tensor]], list[Future[object]]]] = deque()
    copies: deque[torch.cuda.Event | torch.cpu.Event] = deque()

    def run(task: Callable[[], object]) -> object:
        return None if dropped.is_set() else task()

    def oldest() -> list[dict[str, Tensor]]:
        buffers, tasks = filling.popleft()
        for task in tasks:
            task.result()
        if len(copies) == _COPIES_UNDER_WAY:  # otherwise a host that is faster than its GPU would pin a whole epoch
            copies.popleft().synchronize()
        sent = [{kind: x.to(device, non_blocking=True) for kind, x in each.items()} for each in buffers]
        copies.append(torch.cuda.Event() if device.type == "cuda" else torch.cpu.Event())
        copies[-1].record()
        return sent

    try:
        for buffers, tasks in batches:
            filling.append((buffers, [pool.submit(run, task) for task in tasks]))
            size = sum(x.nbytes for each in buffers for x in each.values())
            if len(filling) > min(max(_BYTES_AHEAD // max(size, 1), 1), _MOST_BATCHES_AHEAD):
                yield oldest()
        while filling:
            yield oldest()
    finally:
        dropped.set()
