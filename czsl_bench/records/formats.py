"""The formats of a seed's record, a failure and a plan. docs/reference/records.md describes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal, Self, TypeVar

from pydantic import AfterValidator, ConfigDict, Field

from czsl_bench.config.values import renamed, without_infinities
from czsl_bench.files import digest
from czsl_bench.records.headline import Headline
from czsl_bench.records.probes import Probe
from czsl_bench.records.stored_metrics import Details, Metrics, Stored

FORMAT: Final = 4
RESULT = "result.json"
FAILURE = "failure.json"
_BACKBONE_CONFIG = "content.backbone_config"


class StoredProtocol(Stored):
    """The `protocol` settings, as a record stores them."""

    model_config = ConfigDict(extra="allow")  # settings that were added later

    backbone: str
    backbone_precision: str
    words: list[str]
    views: int | Literal["fresh"]
    image_size: int
    world: Literal["closed", "open"]
    finetune: bool


class StoredSettings(Stored):
    """All settings of a seed, as its record stores them."""

    preset: str | None = None
    protocol: StoredProtocol
    train: dict[str, Any]
    method: Annotated[dict[str, Any], AfterValidator(without_infinities)]


class Content(Stored):
    """The digests of the inputs that the settings only name."""

    split: str
    backbone: str  # the digest of its weights
    backbone_config: str = ""  # the digest of all else that affects its output; empty if there is nothing else
    words: str
    source: str
    code: str = ""  # the digest of a plugin's own files, without comments and formatting
    augment: str = ""  # the digest of a transform file's code
    files: dict[str, str] = Field(default_factory=dict)  # the digests of the files that the method's settings name


class Budget(Stored):
    """The size of the hyperparameter search that chose an experiment's settings."""

    trials: int
    epochs: int
    # If the search ran under another protocol, this says how that differed, such as "protocol.world=open".
    origin: str | None = None


@dataclass(frozen=True)
class Inherited:
    """Annotates a field of Marks that an experiment also gets from its parent, whose weights it starts from."""

    combine: Callable[[Any, Any], Any] = lambda own, parents: own or parents


def _larger(own: float | None, parents: float | None) -> float | None:
    return None if own is None else max(own, parents or 0)


def _union(own: tuple[str, ...] | None, parents: tuple[str, ...] | None) -> tuple[str, ...] | None:
    return None if own is None else tuple(sorted({*own, *(parents or ())}))


class Marks(Stored):
    """The advantages and caveats of a run that tables mark. A mark is None if an earlier format did not record it."""

    heldout_names: Annotated[bool, Inherited()] = False
    trained: bool = True
    imported: bool = False
    rescored: bool = False
    adapted: Annotated[bool, Inherited()] = False  # the method trained its own modules inside the backbone
    test_time: bool = False  # the method adapted to the val and test images
    weighted: Annotated[bool, Inherited()] = False  # the method chose how often to see each training image
    trained_elsewhere: Annotated[bool, Inherited()] = False  # the method was scored with weights from a file
    closed_vocabulary: bool = False  # val or test has new words, which the method has no way to recognise
    tuned: Annotated[Budget | None, Inherited()] = None
    reads_from_backbone: Annotated[tuple[str, ...] | None, Inherited(_union)] = None  # as Needs.inputs names them
    own_network: Annotated[bool, Inherited()] = False  # the method got pixels or image ids, but no image tower
    backbone_trained: Annotated[float | None, Inherited(_larger)] = None  # the share of pretrained weights trained
    shared_images: int | None = None  # how many val and test images have the same pixels as a training image
    unseen_in_training: int | None = None  # how many training images show an unseen pair in the column `also`
    changed: tuple[str, ...] | None = None  # the settings in which the user departed from the preset, for all datasets
    outdated: bool = False  # the results are from before a correction, or from weights that the parent no longer has


class Parent(Stored):
    """The experiment whose weights another one starts from (train.init_from) or rescores."""

    id: str
    method: str
    # The protocol settings in which the parent, or its own parent, differs from the child.
    protocol: dict[str, Any] = Field(default_factory=dict)


class IdRule(Stored):
    """The settings, by their dotted keys, that the id leaves out or hashes with another value."""

    omitted: tuple[str, ...] = ()
    counted_as: dict[str, Any] = Field(default_factory=dict)

    def apply(self, table: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the settings of one table, such as "train", as they are hashed into the id."""
        keys = {name: f"{table}.{name}" for name in values}
        return {name: self.counted_as.get(key, values[name]) for name, key in keys.items() if key not in self.omitted}


class Run(Stored):
    """The fields that a record, a failure and a plan have in common."""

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
    filtered: bool = False  # images have several true attributes, so the filtered metrics chose the checkpoint
    published_split: bool
    processes: int
    marks: Marks
    id_rule: IdRule = IdRule()
    parent: Parent | None = None
    # The version of the built-in method that a plugin extends, if the plugin also sets a version of its own.
    parent_version: int | None = None
    # What the id holds in place of `choices()`, if the experiment was started under an earlier format.
    former_choices: dict[str, Any] | None = None
    declared: dict[str, str] = Field(default_factory=dict)  # what the author of imported scores says about them

    def conditions(self) -> dict[str, Any]:
        """Returns the values that runs must share to be ranked together."""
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
        """Returns the other values that runs of one method must share to be averaged."""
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
        """Returns a hash of every declared input that can change the results, except the seed."""
        return digest([self.method, self.conditions(), self.choices()])[:12]

    def identity(self) -> str:
        """Returns the id under which the experiment is stored and shown.

        An experiment that was started under an earlier format keeps the id that it had then.
        """
        conditions = self.conditions()
        if self.keeps_id_without_backbone_config:
            conditions["backbone"] = self.content.backbone
        if self.former_choices is None:
            choices = self.choices()
        else:
            choices = self.former_choices | {"rescored": self.marks.rescored}
        return digest([self.method, conditions, choices])[:12]

    def marked(self, **marks: object) -> Self:
        """Returns a copy with these marks set."""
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
        """Whether the id is from before the backbone's configuration was hashed into ids."""
        return _BACKBONE_CONFIG in self.id_rule.omitted

    @property
    def is_derived(self) -> bool:
        """Whether the run starts from another experiment's weights, or rescores them."""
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
        """The name of the preset, if the run was trained with a preset from another dataset."""
        preset = self.settings.preset
        return preset if self.marks.trained and preset != self.dataset else None

    def header(self) -> dict[str, Any]:
        """Returns only the fields of `Run`."""
        return {name: getattr(self, name) for name in Run.model_fields}


class EpochRecord(Stored):
    """The losses and the val AUC of one epoch."""

    epoch: int
    losses: dict[str, float]
    val_auc: float | None = None  # at the dataset's k
    logged: dict[str, float | None] = Field(default_factory=dict)  # by Method.log; None if it was not finite


class Record(Run):
    """The result of one finished seed, as result.json stores it."""

    metrics: Metrics
    epoch: int | None = None  # the epoch of the chosen checkpoint
    option: float | None = None
    without_adaptation: dict[str, dict[str, float]] = Field(default_factory=dict)  # the val and test metrics
    val_curve: list[EpochRecord] = Field(default_factory=list)
    stream: str | None = None  # a digest of the sample order
    resumed: list[int] = Field(default_factory=list)
    details: Details
    notes: list[str] = Field(default_factory=list)  # remarks for the user on how the seed was trained
    inference: dict[str, float] = Field(default_factory=dict)  # the costs of one image, which seed 0 measures
    parameters: int | None = None  # the number of trained parameters
    weights: str = ""  # a digest of the saved model
    scores: dict[str, str] = Field(default_factory=dict)  # digests of the per-image scores of val and test
    parent_weights: str = ""  # a digest of the saved model that a derived seed started from
    probe: Probe | None = None
    reads: dict[str, str] = Field(default_factory=dict)  # digests of the files that the method read but did not declare
    versions: dict[str, str] = Field(default_factory=dict)
    hardware: dict[str, Any] = Field(default_factory=dict)
    times: dict[str, Any] = Field(default_factory=dict)

    def headline(self, split_name: str) -> str:
        """Returns the headline metric as text, such as "val AUC@1 12.3"."""
        return f"{self.headline_metric.name(split_name)} {getattr(self.metrics, split_name)[self.auc_key]:.1f}"


class Failure(Run):
    """A seed that failed, as failure.json stores it."""

    error: str


AnyRun = TypeVar("AnyRun", bound=Run)
