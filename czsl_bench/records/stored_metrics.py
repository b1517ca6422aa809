"""The metrics in a record, and the details that the report shows."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

# Every record has these metrics. A valid record may lack a metric that a later release added.
_REQUIRED = [f"{name}@{k}" for k in (1, 3, 5) for name in ("auc", "hm", "seen", "unseen", "attr", "obj", "auc_exact")]
Percent = Annotated[float, Field(ge=0, le=100 + 1e-9)]


class Stored(BaseModel):
    """The base class of all stored formats."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Metrics(Stored):
    """A seed's metrics in percent, by keys such as `auc@1`."""

    val: dict[str, Percent]
    test: dict[str, Percent]
    at_val_bias: dict[str, Percent] = Field(default_factory=dict)  # on test

    @field_validator("val", "test")
    @classmethod
    def _complete(cls, values: dict[str, float]) -> dict[str, float]:
        if absent := [key for key in _REQUIRED if key not in values]:
            raise ValueError(f"{absent[0]} is absent")
        return values


class Mistake(Stored):
    """A wrongly predicted pair, and the number of images for which it was predicted."""

    attr: str
    obj: str
    images: int


class PairAccuracy(Stored):
    """The accuracy on the test images of one pair."""

    attr: str
    obj: str
    seen: bool
    images: int
    accuracy: Percent
    taken_for: tuple[Mistake, ...] = ()  # the most common predictions for its misclassified images

    @property
    def errors(self) -> int:
        return round(self.images * (1 - self.accuracy / 100))


OTHER = ""  # in a confusion table, this stands for all names other than the most common ones
Confusion = dict[str, dict[str, int]]  # numbers of images, by the true name and then by the predicted name


class Details(Stored):
    """The details that the report shows, all at the dataset's k."""

    bias: float  # the calibration bias with the best harmonic mean on val
    curve: list[tuple[Percent, Percent]]  # unseen and seen accuracy on test
    worst_pairs: list[PairAccuracy]  # on test, at that bias; sorted by errors, or before format 3 by accuracy
    same_rows: bool = True  # whether the summaries' rows are in the dataset's own order
    attr_confusion: Confusion | None = None  # on test, at that bias
    obj_confusion: Confusion | None = None
    new_share: float = 0  # the share of test images with a word that no training pair has
    margin_effect: float = 0  # by how many points tied or close scores make the standard HM too low
