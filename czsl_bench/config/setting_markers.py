"""Markers with which one of the harness's own settings says when it has an effect, and how it follows the epochs.

The markers that methods can use too are in czsl_bench/markers.py.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

Marker = TypeVar("Marker")
OfSettings = Callable[[Any], Any]  # it gets all the Settings


@dataclass(frozen=True)
class HasEffectIf:
    """While the condition is false, the id holds the setting's default in place of its value."""

    condition: OfSettings


@dataclass(frozen=True)
class EffectiveValue:
    """The id holds this in place of the setting's value, so that values with the same effect get the same id."""

    value: OfSettings


@dataclass(frozen=True)
class InIdIf:
    """While the condition is false, the setting is not part of the id."""

    condition: OfSettings


@dataclass(frozen=True)
class ScalesWithEpochs:
    """When a preset's epochs are scaled to another dataset, this setting is scaled by the same factor."""

    whole_epochs: bool = True

    def scaled(self, value: Any, factor: float) -> Any:
        if isinstance(value, tuple):
            return tuple(self.scaled(item, factor) for item in value)
        return round(value * factor) if self.whole_epochs else value * factor


def marked_fields(model: type[BaseModel], kind: type[Marker]) -> Iterator[tuple[str, Marker]]:
    """Yields the name and the marker of each field that has a marker of this kind."""
    for name, field in model.model_fields.items():
        for marker in field.metadata:
            if isinstance(marker, kind):
                yield name, marker
