"""How the numbers of a probe are stored and compared. Records and feature banks both have probes."""

import math
from collections.abc import Iterable, Sequence

# Shares of the largest number. Other CPU kernels and thread counts move an fp32 loss by about 1e-5 of its size.
TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 5e-2
_SMALLEST_DIFFERENCE = 1e-5


def rounded(numbers: Iterable[float]) -> list[float]:
    """Keeps six digits. JSON cannot hold NaN or an infinity, so these become 0."""
    return [float(f"{number:.6g}") if math.isfinite(number) else 0.0 for number in numbers]


def agree(first: Sequence[float], second: Sequence[float], tolerance: float = TOLERANCE) -> bool:
    if first == second:
        return True
    if len(first) != len(second):
        return False
    allowed = _SMALLEST_DIFFERENCE + tolerance * max(map(abs, [*first, *second]))
    return all(abs(one - other) <= allowed for one, other in zip(first, second, strict=True))
