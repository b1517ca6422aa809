"""Measures the peak memory of a computation's tensors, and skips the arithmetic on large ones."""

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
    """Returns zeros with the layout of `like`, which take no memory until they are written to."""
    size = like.untyped_storage().nbytes()
    if not size:
        return torch.empty(like.shape, dtype=like.dtype)
    pages = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=like.dtype)
    return torch.empty(0, dtype=like.dtype).set_(pages.untyped_storage(), 0, like.shape, like.stride())


class TensorTracker(TorchDispatchMode):
    """Counts the inputs and outputs of every operation, so it finds a tower's weights wherever they are stored.

    An operation on large floating-point tensors returns zeros. Labels, indices and masks keep their real values.
    """

    def __init__(self, ceiling: int) -> None:
        """The tracker raises MemoryError if the tensors that it really computes exceed `ceiling` bytes."""
        super().__init__()
        self.ceiling = ceiling
        self.known: set[int] = set()  # the ids of the storages that are counted
        self.held = 0  # the bytes of tensors that were not created under the tracker
        self.computed = 0  # the bytes of live results that were really computed
        self.skipped = 0  # the bytes of live results that were replaced by zeros
        self.peak = 0  # the highest value of computed + skipped

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports dynamo, which is slow

    def peak_of(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the peak bytes of the tensors that were created under the tracker."""
        self.peak = self.computed + self.skipped
        with self:
            work()
        return self.peak

    def hold(self, values: Any) -> None:
        """Counts the tensors in `values` as held, unless they are counted already."""
        self._count(values, "held")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        heartbeat.beat()
        kwargs = kwargs or {}
        self.hold((args, kwargs))
        result = _without_arithmetic(func, args, kwargs)
        if result is not None:
            self._count(result, "skipped")
        else:
            result = func(*args, **kwargs)
            self._count(result, "computed")
        self.peak = max(self.peak, self.computed + self.skipped)
        if self.computed > self.ceiling:
            raise MemoryError
        return result

    def _count(self, values: Any, total: str) -> None:
        def change(key: int, size: int) -> None:
            self.known ^= {key}  # adds the key when the storage is first seen, and removes it when the storage is freed
            setattr(self, total, getattr(self, total) + size)

        for tensor in tree_leaves(values):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if id(storage) not in self.known:
                    change(id(storage), storage.nbytes())
                    weakref.finalize(storage, change, id(storage), -storage.nbytes())


def _without_arithmetic(func: Any, args: Any, kwargs: Any) -> Any:
    """Returns a result of the right shape and type, or None if the operation must really run."""
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    only_shapes = func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default
    if only_shapes or any(tensor.layout != torch.strided for tensor in tensors):
        return None
    if not any(tensor.is_floating_point() and tensor.numel() >= _LARGE for tensor in tensors):
        return None
    if func._schema.is_mutable:
        return args[0] if func._schema.name.endswith("_") and len(func._schema.returns) == 1 else None
    with suppress(RuntimeError):  # this fails if the result's shape depends on the values
        meta_args, meta_kwargs = tree_map(_on_meta, (args, kwargs))
        return tree_map_only(Tensor, untouched_zeros, func(*meta_args, **meta_kwargs))
    return None


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
