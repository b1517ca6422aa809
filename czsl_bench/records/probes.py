"""A probe: a few numbers that an experiment computes on made-up input.

An id covers only the declared inputs. If a probe gives other numbers than it gave before, something else has changed.
"""

from pydantic import Field

from czsl_bench.probing import HALF_PRECISION_TOLERANCE, TOLERANCE, agree
from czsl_bench.records.stored_metrics import Stored


class Probe(Stored):
    """The numbers that one probe computed."""

    torch_version: str  # such as "2.9". Another version may draw other random numbers from the same seed.
    half_precision: bool = False
    numbers: dict[str, list[float]] = Field(default_factory=dict)  # by what they are, such as "scores"

    def differences(self, other: "Probe") -> list[str]:
        """Returns the names of the numbers that both probes have, and that differ by more than rounding."""
        if self.torch_version != other.torch_version:
            return []
        tolerance = HALF_PRECISION_TOLERANCE if self.half_precision or other.half_precision else TOLERANCE
        return [
            name
            for name, numbers in self.numbers.items()
            if name in other.numbers and not agree(numbers, other.numbers[name], tolerance)
        ]
