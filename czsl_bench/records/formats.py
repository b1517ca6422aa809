"""What a run leaves behind. docs/records.md describes the format."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal, Self, TypeVar

from pydantic import AfterValidator, ConfigDict, Field

from czsl_bench.config.values import renamed, without_infinities
from czsl_bench.files import digest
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
    source: str
    code: str = ""  # of a plugin's own files, without comments and formatting
    augment: str = ""  # of a transform file's code
    files: dict[str, str] = Field(default_factory=dict)  # those that the method's settings name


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
    test_time: bool = False  # it adapted to val's and to test's images
    weighted: bool = False  # it chose how often to see each training image
    closed_vocabulary: bool = False  # val or test has new words, and it has nothing to know one by
    tuned: Budget | None = None
    reads_from_backbone: tuple[str, ...] | None = None  # as Needs.inputs names them
    own_network: bool = False  # it got pixels or ids, but no tower to put them through
    backbone_trained: float | None = None  # the share of its pretrained parameters
    shared_images: int | None = None  # in val and test, with the pixels of a training image
    changed: tuple[str, ...] | None = None  # the settings in which the user departed from the preset, for all datasets
    outdated: bool = False  # its figures are from before a correction


class IdRule(Stored):
    """The settings that do not enter the id as they stand, by their dotted keys."""

    omitted: tuple[str, ...] = ()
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
    filtered: bool = False  # its images have several true attributes, and the filtered figures chose its checkpoint
    published_split: bool
    processes: int
    marks: Marks
    id_rule: IdRule = IdRule()
    parent_version: int | None = None  # of the built-in method that a plugin extends, if its own version hides that
    former_choices: dict[str, Any] | None = None  # what the id holds, if its row was started under an earlier format

    def conditions(self) -> dict[str, Any]:
        """What runs must share to be ranked together."""
        protocol = self.id_rule.apply("protocol", dict(self.settings.protocol))
        protocol |= {"backbone": self.content.backbone, "words": self.content.words}
        if self.filtered:
            protocol["filtered"] = True
        if self.content.augment:
            protocol["augment"] = self.content.augment
        return {"split": self.content.split, "k": self.k, "imported": self.marks.imported, **protocol}

    def choices(self) -> dict[str, Any]:
        """What else runs of one method must share to be averaged."""
        tables = {"train": self.settings.train, "method": self.settings.method}
        if self.content.files:
            tables["method"] = renamed(self.settings.method, self.content.files)
        return {
            "version": [self.method_version, self.parent_version] if self.parent_version else self.method_version,
            "source": None if self.built_in else self.content.source,
            "processes": self.processes,
            "rescored": self.marks.rescored,
            **{
                f"{table}.{name}": value
                for table, values in tables.items()
                for name, value in self.id_rule.apply(table, values).items()
            },
        }

    def declared_id(self) -> str:
        """A pure function of all that was declared and can change the figures, but for the seed."""
        return digest([self.method, self.conditions(), self.choices()])[:12]

    def identity(self) -> str:
        """The id that its row shows, and is stored under."""
        if self.former_choices is None:
            return self.declared_id()
        return digest([self.method, self.conditions(), self.former_choices | {"rescored": self.marks.rescored}])[:12]

    def marked(self, **marks: object) -> Self:
        return self.model_copy(update={"marks": self.marks.model_copy(update=marks)})

    @property
    def auc_key(self) -> str:
        """Of the figure by which it is chosen and ranked."""
        return f"auc{'_filtered' * self.filtered}@{self.k}"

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
    without_adaptation: dict[str, dict[str, float]] = Field(default_factory=dict)  # val's and test's figures
    val_curve: list[EpochRecord] = Field(default_factory=list)
    stream: str | None = None
    resumed: list[int] = Field(default_factory=list)
    details: Details
    notes: list[str] = Field(default_factory=list)  # for the user, on how it was trained
    inference: dict[str, float] = Field(default_factory=dict)  # the costs of one image, which seed 0 measures
    parameters: int | None = None  # how many were trained
    reads: dict[str, str] = Field(default_factory=dict)  # digests of what the method read and had not declared
    versions: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)
    times: dict[str, Any] = Field(default_factory=dict)

    def headline(self, part: str) -> str:
        return f"{'filtered ' * self.filtered}{part} AUC@{self.k} {getattr(self.metrics, part)[self.auc_key]:.1f}"


class Failure(Run):
    error: str


AnyRun = TypeVar("AnyRun", bound=Run)
