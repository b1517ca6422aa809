"""What a run leaves behind. docs/records.md describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self, TypeVar

from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from czsl_bench.config.values import without_infinities
from czsl_bench.errors import UserError
from czsl_bench.evaluation.metrics import val_tolerance
from czsl_bench.files import digest, write_atomically
from czsl_bench.plugins.ledger import Ledger
from czsl_bench.records import migrations
from czsl_bench.records.figures import Details, Metrics, Stored

FORMAT: Final = 3
RESULT, FAILURE = "result.json", "failure.json"


class StoredProtocol(Stored):
    model_config = ConfigDict(extra="allow")  # settings that were added later

    backbone: str
    backbone_precision: str
    words: list[str]
    views: int | Literal["fresh"]
    image_size: int
    world: Literal["closed", "open"]
    finetune: bool


class StoredSettings(Stored):
    preset: str | None = None
    protocol: StoredProtocol
    train: dict[str, Any]
    method: Annotated[dict[str, Any], AfterValidator(without_infinities)]


class Content(Stored):
    """Digests of what the settings only name."""

    split: str
    backbone: str
    words: str
    source: str  # as the id holds it
    code: str = ""  # of a plugin's own files, without comments and formatting; format 1 has none


class Budget(Stored):
    trials: int
    epochs: int
    # Only if the search ran under another protocol: what it had instead, such as "protocol.world=open".
    origin: str | None = None


class Marks(Stored):
    """What a run had, beyond the protocol. None where an earlier format did not record it."""

    heldout_names: bool = False
    trained: bool = True
    imported: bool = False
    rescored: bool = False
    adapted: bool = False  # the method trained parts of its own inside the backbone
    tuned: Budget | None = None
    reads_from_backbone: tuple[str, ...] | None = None  # as Needs.inputs names them
    own_network: bool = False  # it got pixels or ids, but no tower to put them through
    backbone_trained: float | None = None  # the share of its pretrained parameters
    shared_images: int | None = None  # in val and test, with the pixels of a training image
    changed: tuple[str, ...] | None = None  # the settings in which the user departed from the preset, for all datasets
    outdated: bool = False  # the built-in method has been corrected since


class IdRule(Stored):
    """The settings that do not enter the id as they stand, by their dotted keys. The defaults are format 1's."""

    omitted: tuple[str, ...] = ("train.checkpoint_every", "train.workers")
    counted_as: dict[str, Any] = Field(default_factory=dict)

    def apply(self, table: str, values: Mapping[str, Any]) -> dict[str, Any]:
        keys = {name: f"{table}.{name}" for name in values}
        return {name: self.counted_as.get(key, values[name]) for name, key in keys.items() if key not in self.omitted}


class Run(Stored):
    """What a record and a failure have in common."""

    format: Literal[1, 2, 3]
    method: str
    dataset: str
    seed: int = Field(ge=0)
    seeds: int = Field(ge=1, le=100_000)  # how many the command asked for
    variant: str | None = None
    method_version: int
    built_in: bool
    settings: StoredSettings
    content: Content
    k: Literal[1, 3, 5]
    published_split: bool
    processes: int
    marks: Marks
    id_rule: IdRule = IdRule()

    def conditions(self) -> dict[str, Any]:
        """What runs must share to be ranked together."""
        protocol = self.id_rule.apply("protocol", dict(self.settings.protocol))
        protocol |= {"backbone": self.content.backbone, "words": self.content.words}
        return {"split": self.content.split, "k": self.k, "imported": self.marks.imported, **protocol}

    def choices(self) -> dict[str, Any]:
        """What else runs of one method must share to be averaged."""
        return {
            "version": self.method_version,
            "source": None if self.built_in else self.content.source,
            "processes": self.processes,
            "rescored": self.marks.rescored,
            **{
                f"{table}.{name}": value
                for table in ("train", "method")
                for name, value in self.id_rule.apply(table, getattr(self.settings, table)).items()
            },
        }

    def identity(self) -> str:
        """All that can change the figures, but for the seed."""
        return digest([self.method, self.conditions(), self.choices()])[:12]

    def marked(self, **marks: object) -> Self:
        return self.model_copy(update={"marks": self.marks.model_copy(update=marks)})

    @property
    def borrowed_preset(self) -> str | None:
        preset = self.settings.preset
        return preset if self.marks.trained and preset != self.dataset else None

    def header(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Run.model_fields}


class EpochRecord(Stored):
    epoch: int
    losses: dict[str, float]
    val_auc: float | None = None  # at the dataset's k
    logged: dict[str, float | None] = Field(default_factory=dict)  # by Method.log; None if it was not finite


class Record(Run):
    metrics: Metrics
    epoch: int | None = None  # of the chosen checkpoint
    option: float | None = None
    val_curve: list[EpochRecord] = Field(default_factory=list)
    stream: str | None = None
    resumed: list[int] = Field(default_factory=list)
    details: Details
    notes: list[str] = Field(default_factory=list)  # for the user, on how it was trained
    parameters: int | None = None  # how many were trained
    reads: dict[str, str] = Field(default_factory=dict)  # digests of what the method read from outside its source
    versions: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)
    times: dict[str, Any] = Field(default_factory=dict)

    @property
    def is_of_chosen_model(self) -> bool:
        """Before format 3 the trained model was scored, whose unsaved state might be that of a later epoch."""
        chosen = next((entry.val_auc for entry in self.val_curve if entry.epoch == self.epoch), None)
        if self.format >= 3 or chosen is None:
            return True
        gain = self.metrics.val[f"auc@{self.k}"] - chosen
        return abs(gain) <= val_tolerance(chosen) or (gain > 0 and self.option is not None)


class Failure(Run):
    error: str


class NewerFormat(UserError):
    pass


AnyRun = TypeVar("AnyRun", bound=Run)


def read_run(kind: type[AnyRun], path: Path) -> AnyRun:
    try:
        content = path.read_bytes()
        run = kind.model_validate_json(content)
        return run if run.format == FORMAT else run.marked(**migrations.marks_of(run))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as invalid:
        faults = invalid.errors()
    for fault in faults:
        if fault["loc"] == ("format",) and isinstance(fault["input"], int) and fault["input"] > FORMAT:
            raise NewerFormat(f"{path} has format {fault['input']}, from a newer czsl-bench. Upgrade to read it.")
    where = ".".join(str(part) for part in faults[0]["loc"])
    raise UserError(f"{path} is damaged ({where + ': ' if where else ''}{faults[0]['msg']}).")


def write_run(run: Record | Failure, folder: Path) -> None:
    name = RESULT if isinstance(run, Record) else FAILURE
    if isinstance(run, Record) and (reads := Ledger(folder.parent).reads()):
        names = {file: Path(file).name if Path(file).is_absolute() else file for file in sorted(reads)}
        run = run.model_copy(update={"reads": {name: reads[file] for file, name in names.items()}})
    write_atomically(folder / name, json.dumps(run.model_dump(mode="json"), indent=1) + "\n")
    if isinstance(run, Record):
        (folder / FAILURE).unlink(missing_ok=True)
