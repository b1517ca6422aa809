"""Stores and compares the numbers of a probe: the outputs of some code on fixed inputs, which reveal changes to it.

Both records and feature banks have probes.
"""

import math
from collections.abc import Iterable, Sequence

# Tolerances are relative to the largest number. Another CPU kernel or thread count changes an fp32 loss by about 1e-5
# of its size.
TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 5e-2
_SMALLEST_DIFFERENCE = 1e-5


def rounded(numbers: Iterable[float]) -> list[float]:
    """Rounds numbers to six significant digits. NaN and infinities become 0, because JSON cannot hold them."""
    return [float(f"{number:.6g}") if math.isfinite(number) else 0.0 for number in numbers]


def agree(first: Sequence[float], second: Sequence[float], tolerance: float = TOLERANCE) -> bool:
    """Returns whether two probes have the same length and the same numbers, within a relative tolerance."""
    if first == second:
        return True
    if len(first) != len(second):
        return False
    allowed = _SMALLEST_DIFFERENCE + tolerance * max(map(abs, [*first, *second]))
    return all(abs(one - other) <= allowed for one, other in zip(first, second, strict=True))
