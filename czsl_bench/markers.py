"""Marks on a setting's type that say how it enters a run's id. czsl_bench.api offers them to methods."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AddedLater:
    """`Annotated[float, AddedLater()]`: the setting stays out of the id while it has its default.

    That default must do what was done before the setting existed, and must never change.
    """


@dataclass(frozen=True)
class SpeedOnly:
    """`Annotated[int, SpeedOnly()]`: the setting only trades memory for time, so no value starts a new row."""


@dataclass(frozen=True)
class OpenWorldOnly:
    """`Annotated[int, OpenWorldOnly()]`: the setting acts only in the open world, so it is in no closed row's id."""
