"""The metrics in a record, and the details that the report shows."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

# Every record has these. A metric that a later release added may be absent, and the record is still whole.
_REQUIRED = [f"{name}@{k}" for k in (1, 3, 5) for name in ("auc", "hm", "seen", "unseen", "attr", "obj", "auc_exact")]
Percent = Annotated[float, Field(ge=0, le=100 + 1e-9)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Metrics(Stored):
    val: dict[str, Percent]
    test: dict[str, Percent]
    at_val_bias: dict[str, Percent] = Field(default_factory=dict)  # on test

    @field_validator("val", "test")
    @classmethod
    def _complete(cls, figures: dict[str, float]) -> dict[str, float]:
        if absent := [key for key in _REQUIRED if key not in figures]:
            raise ValueError(f"{absent[0]} is absent")
        return figures


class Mistake(Stored):
    attr: str
    obj: str
    images: int


class PairAccuracy(Stored):
    attr: str
    obj: str
    seen: bool
    images: int
    accuracy: Percent
    taken_for: tuple[Mistake, ...] = ()  # the commonest top pairs of its wrong images

    @property
    def errors(self) -> int:
        return round(self.images * (1 - self.accuracy / 100))


OTHER = ""  # in a confusion, all the names that are not among its commonest
Confusion = dict[str, dict[str, int]]  # images, by their true name and then by the name in their top pair


class Details(Stored):
    """For the report, all at the dataset's k."""

    bias: float  # the one with the best harmonic mean on val
    curve: list[tuple[Percent, Percent]]  # unseen and seen accuracy on test
    worst_pairs: list[PairAccuracy]  # on test, at that bias; by errors, and before format 3 by accuracy
    same_rows: bool = True  # whether the summaries' rows are in the dataset's own order
    attr_confusion: Confusion | None = None  # on test, at that bias
    obj_confusion: Confusion | None = None
    new_share: float = 0  # of the test images: those with a word that no training pair has
    margin_effect: float = 0  # in points, where tied or close scores make the standard metrics wrong
