"""Counts the bytes of the tensors that some work holds at once, without doing the arithmetic of the large ones."""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from czsl_bench.runtime import heartbeat

_LARGE = 1 << 18  # elements


def untouched_zeros(like: Tensor) -> Tensor:
    """They take no memory until they are written to."""
    size = like.untyped_storage().nbytes()
    if not size:
        return torch.empty(like.shape, dtype=like.dtype)
    pages = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=like.dtype)
    return torch.empty(0, dtype=like.dtype).set_(pages.untyped_storage(), 0, like.shape, like.stride())


class TensorTracker(TorchDispatchMode):
    """Sees every tensor that an operation takes or gives, so it finds a tower's weights wherever they are kept.

    An operation on large floating-point tensors gives zeros. Labels, indices and masks keep their real values.
    """

    def __init__(self, ceiling: int) -> None:
        """It raises MemoryError when what it really computes passes `ceiling` bytes."""
        super().__init__()
        self.ceiling, self.known = ceiling, set[int]()
        self.held = 0  # bytes that were there before
        self.computed = self.skipped = self.peak = 0  # bytes made here and still alive, and their most

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports it

    def peak_of(self, work: Callable[[], object]) -> int:
        self.peak = self.computed + self.skipped
        with self:
            work()
        return self.peak

    def hold(self, values: Any) -> None:
        self._count(values, "held")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        heartbeat.beat()
        self.hold((args, kwargs := kwargs or {}))
        if (result := _without_arithmetic(func, args, kwargs)) is not None:
            self._count(result, "skipped")
        else:
            self._count(result := func(*args, **kwargs), "computed")
        self.peak = max(self.peak, self.computed + self.skipped)
        if self.computed > self.ceiling:
            raise MemoryError
        return result

    def _count(self, values: Any, total: str) -> None:
        def change(key: int, size: int) -> None:
            self.known ^= {key}
            setattr(self, total, getattr(self, total) + size)

        for tensor in tree_leaves(values):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if id(storage) not in self.known:
                    change(id(storage), storage.nbytes())
                    weakref.finalize(storage, change, id(storage), -storage.nbytes())


def _without_arithmetic(func: Any, args: Any, kwargs: Any) -> Any:
    """A result of the right form, or None if the operation must really run."""
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    only_shapes = func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default
    if only_shapes or any(tensor.layout != torch.strided for tensor in tensors):
        return None
    if not any(tensor.is_floating_point() and tensor.numel() >= _LARGE for tensor in tensors):
        return None
    if func._schema.is_mutable:
        return args[0] if func._schema.name.endswith("_") and len(func._schema.returns) == 1 else None
    with suppress(RuntimeError):  # its result's shape depends on the values
        meta_args, meta_kwargs = tree_map(_on_meta, (args, kwargs))
        return tree_map_only(Tensor, untouched_zeros, func(*meta_args, **meta_kwargs))
    return None


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
