"""Markers that say whether a setting is part of an experiment's id. Methods import them from czsl_bench.api."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AddedLater:
    """Marks a setting that was added after experiments were stored: `Annotated[float, AddedLater()]`.

    The setting is not part of the id while it has its default, so the stored experiments keep their ids. The default
    must give the same behaviour as before the setting existed, and it must never change.
    """


@dataclass(frozen=True)
class SpeedOnly:
    """Marks a setting that affects only speed and memory: `Annotated[int, SpeedOnly()]`.

    The setting is never part of the id, so changing it does not create a new experiment.
    """


@dataclass(frozen=True)
class OpenWorldOnly:
    """Marks a setting that has an effect only in the open world: `Annotated[int, OpenWorldOnly()]`.

    The setting is not part of the id of a closed-world experiment.
    """
