"""Tolerances for how much rounding can change a method's scores when the same images come in another batch.

A GPU chooses its kernels by the shapes of their inputs, and each kernel sums in a different order. In float32 that
changes only the last digits. In half precision every layer rounds to two or three digits, and the differences add up.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HALVES = torch.bfloat16, torch.float16
_PRODUCTS = re.compile(r"linear|matmul|mm$|conv|einsum|attention|tensordot|lstm|gru")


class Tolerance(NamedTuple):
    """The difference that two scores may have. The two terms are added."""

    of_spread: float  # a fraction of the scores' interquartile range
    of_size: float  # a fraction of the scores' absolute value


FULL_PRECISION = Tolerance(0.01, 0.001)
HALF_PRECISION = Tolerance(0.1, 0.03)


class _HalfProductWatcher(TorchFunctionMode):
    """Notes whether a product is computed in half precision.

    Other operations are ignored, because a feature bank's float16 values pass through them without any rounding.
    """

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _PRODUCTS.search(getattr(func, "__name__", "")):
            first = result[0] if isinstance(result, tuple) else result
            self.found |= isinstance(first, Tensor) and first.dtype in _HALVES
        return result


def uses_half_precision(score: Callable[[], Tensor]) -> bool:
    """Calls `score`, and says whether it computed a product, or its result, in bfloat16 or float16."""
    watcher = _HalfProductWatcher()
    with watcher:
        scores = score()
    return watcher.found or scores.dtype in _HALVES
