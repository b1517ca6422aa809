"""Markers that say when one of the harness's settings has an effect, and whether it scales with the epochs.

The markers that methods can use too are in czsl_bench/markers.py.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

Marker = TypeVar("Marker")
OfSettings = Callable[[Any], Any]  # a function of the whole Settings object


@dataclass(frozen=True)
class HasEffectIf:
    """Marks a setting that has an effect only under a condition. Otherwise, its default is hashed into the id."""

    condition: OfSettings


@dataclass(frozen=True)
class EffectiveValue:
    """Gives the value that is hashed into the id for a setting, so that values with the same effect get the same id."""

    value: OfSettings


@dataclass(frozen=True)
class InIdIf:
    """Marks a setting that is part of the id only while a condition is true."""

    condition: OfSettings


@dataclass(frozen=True)
class ScalesWithEpochs:
    """Marks a setting that is scaled by the same factor when a preset's epochs are scaled for another dataset."""

    whole_epochs: bool = True

    def scaled(self, value: Any, factor: float) -> Any:
        """Multiplies a number, or each number of a tuple, by the factor."""
        if isinstance(value, tuple):
            return tuple(self.scaled(item, factor) for item in value)
        return round(value * factor) if self.whole_epochs else value * factor


def marked_fields(model: type[BaseModel], kind: type[Marker]) -> Iterator[tuple[str, Marker]]:
    """Yields the name and the marker of each field that has a marker of this kind."""
    for name, field in model.model_fields.items():
        for marker in field.metadata:
            if isinstance(marker, kind):
                yield name, marker
