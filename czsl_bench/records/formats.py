"""What a run leaves behind. docs/records.md describes the format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal, Self, TypeVar

from pydantic import AfterValidator, ConfigDict, Field

from czsl_bench.config.values import renamed, without_infinities
from czsl_bench.files import digest
from czsl_bench.records.figures import Details, Metrics, Stored
from czsl_bench.records.headline import Headline
from czsl_bench.records.probes import Probe

FORMAT: Final = 4
RESULT, FAILURE = "result.json", "failure.json"
_BACKBONE_CONFIG = "content.backbone_config"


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
    backbone: str  # of its weights
    backbone_config: str = ""  # of all else that affects its output; empty if its weights say everything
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


@dataclass(frozen=True)
class Inherited:
    """On a field of Marks: an experiment that starts from another one's weights gets that one's mark too."""

    combine: Callable[[Any, Any], Any] = lambda own, parents: own or parents


def _larger(own: float | None, parents: float | None) -> float | None:
    return None if own is None else max(own, parents or 0)


def _union(own: tuple[str, ...] | None, parents: tuple[str, ...] | None) -> tuple[str, ...] | None:
    return None if own is None else tuple(sorted({*own, *(parents or ())}))


class Marks(Stored):
    """What a run had, beyond the protocol. None where an earlier format did not record it."""

    heldout_names: Annotated[bool, Inherited()] = False
    trained: bool = True
    imported: bool = False
    rescored: bool = False
    adapted: Annotated[bool, Inherited()] = False  # the method trained parts of its own inside the backbone
    test_time: bool = False  # it adapted to val's and to test's images
    weighted: Annotated[bool, Inherited()] = False  # it chose how often to see each training image
    trained_elsewhere: Annotated[bool, Inherited()] = False  # it was scored with weights that it loaded from a file
    closed_vocabulary: bool = False  # val or test has new words, and it has nothing to know one by
    tuned: Annotated[Budget | None, Inherited()] = None
    reads_from_backbone: Annotated[tuple[str, ...] | None, Inherited(_union)] = None  # as Needs.inputs names them
    own_network: Annotated[bool, Inherited()] = False  # it got pixels or ids, but no tower to put them through
    backbone_trained: Annotated[float | None, Inherited(_larger)] = None  # the share of its pretrained parameters
    shared_images: int | None = None  # in val and test, with the pixels of a training image
    unseen_in_training: int | None = None  # how many training images show an unseen pair, by the column `also`
    changed: tuple[str, ...] | None = None  # the settings in which the user departed from the preset, for all datasets
    outdated: bool = False  # its results are from before a correction, or from weights that its parent no longer has


class Parent(Stored):
    """The experiment whose weights another one starts from (train.init_from) or rescores."""

    id: str
    method: str
    protocol: dict[str, Any] = Field(default_factory=dict)  # what it, or its own parent, had in place of the child's


class IdRule(Stored):
    """The settings that do not enter the id as they stand, by their dotted keys."""

    omitted: tuple[str, ...] = ()
    counted_as: dict[str, Any] = Field(default_factory=dict)

    def apply(self, table: str, values: Mapping[str, Any]) -> dict[str, Any]:
        keys = {name: f"{table}.{name}" for name in values}
        return {name: self.counted_as.get(key, values[name]) for name, key in keys.items() if key not in self.omitted}


class Run(Stored):
    """What a record and a failure have in common."""

    format: Literal[1, 2, 3, 4]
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
    parent: Parent | None = None
    parent_version: int | None = None  # of the built-in method that a plugin extends, if its own version hides that
    former_choices: dict[str, Any] | None = None  # what the id holds, if its row was started under an earlier format
    declared: dict[str, str] = Field(default_factory=dict)  # what the author of imported scores says about them

    def conditions(self) -> dict[str, Any]:
        """What runs must share to be ranked together."""
        protocol = self.id_rule.apply("protocol", dict(self.settings.protocol))
        protocol |= {"backbone": self.content.backbone, "words": self.content.words}
        if self.content.backbone_config:
            protocol["backbone"] = digest(self.content.backbone, self.content.backbone_config)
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
            **{f"declared.{name}": value for name, value in self.declared.items()},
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
        """The id under which the experiment is stored and shown. One that an earlier format started keeps its id."""
        conditions = self.conditions()
        if self.keeps_id_without_backbone_config:
            conditions["backbone"] = self.content.backbone
        if self.former_choices is None:
            choices = self.choices()
        else:
            choices = self.former_choices | {"rescored": self.marks.rescored}
        return digest([self.method, conditions, choices])[:12]

    def marked(self, **marks: object) -> Self:
        return self.model_copy(update={"marks": self.marks.model_copy(update=marks)})

    def inheriting(self, parents: Marks) -> Self:
        """Returns this run with the marks that it gets from its parent."""
        combined = {
            name: marker.combine(getattr(self.marks, name), getattr(parents, name))
            for name, field in Marks.model_fields.items()
            for marker in field.metadata
            if isinstance(marker, Inherited)
        }
        return self.marked(**combined)

    def with_backbone_config(self, backbone_config: str) -> Self:
        """Returns this run with the digest of its backbone's configuration, under the id that it has without it."""
        content = self.content.model_copy(update={"backbone_config": backbone_config})
        rule = self.id_rule.model_copy(update={"omitted": (*self.id_rule.omitted, _BACKBONE_CONFIG)})
        return self.model_copy(update={"content": content, "id_rule": rule})

    @property
    def keeps_id_without_backbone_config(self) -> bool:
        return _BACKBONE_CONFIG in self.id_rule.omitted

    @property
    def is_derived(self) -> bool:
        return self.marks.rescored or bool(self.settings.train.get("init_from"))

    @property
    def headline_metric(self) -> Headline:
        return Headline(self.filtered, self.k)

    @property
    def auc_key(self) -> str:
        """The key of the metric by which the run is chosen and ranked."""
        return self.headline_metric.key()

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
    weights: str = ""  # a digest of the saved model
    scores: dict[str, str] = Field(default_factory=dict)  # digests of the per-image scores of val and test
    parent_weights: str = ""  # a digest of the saved model that a derived seed started from
    probe: Probe | None = None
    reads: dict[str, str] = Field(default_factory=dict)  # digests of what the method read and had not declared
    versions: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)
    times: dict[str, Any] = Field(default_factory=dict)

    def headline(self, part: str) -> str:
        return f"{self.headline_metric.name(part)} {getattr(self.metrics, part)[self.auc_key]:.1f}"


class Failure(Run):
    error: str


AnyRun = TypeVar("AnyRun", bound=Run)
