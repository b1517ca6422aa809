"""Sums the losses and logged values of an epoch's steps."""

from collections.abc import Mapping

from torch import Tensor


class Totals:
    """Weighted sums of named numbers. They stay on the device until they are read."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor | float] = {}
        self.weights: dict[str, float] = {}

    def add(self, values: Mapping[str, Tensor | float], weight: float) -> None:
        """Adds each value, multiplied by `weight`, to the sum of its name."""
        for name, value in values.items():
            total = self.sums.get(name, 0.0)
            if not isinstance(value, Tensor):
                self.sums[name] = total + value * weight
            elif isinstance(total, Tensor) and total.device == value.device:
                total.add_(value.detach(), alpha=weight)
            else:
                self.sums[name] = total + value.detach().double() * weight
            self.weights[name] = self.weights.get(name, 0) + weight

    def read(self) -> dict[str, tuple[float, float]]:
        """Returns each sum with its total weight, and resets all sums."""
        totals = {name: (float(total), self.weights[name]) for name, total in self.sums.items()}
        self.sums = {}
        self.weights = {}
        return totals
