"""An experiment: one method with one set of settings on one dataset. `resolve` is its only constructor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from czsl_bench.api import Needs
from czsl_bench.config.settings import Settings
from czsl_bench.data.dataset import Dataset
from czsl_bench.features.bank import Bank
from czsl_bench.features.inputs import input_marks
from czsl_bench.features.viewing import Viewing
from czsl_bench.model.building import ModelSpec
from czsl_bench.model.vocabulary import Vocabulary
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records.formats import FORMAT, Content, Marks, Run
from czsl_bench.records.identity import declared, rescored, under_stored_id
from czsl_bench.records.layout import Origin
from czsl_bench.records.lineage import parent_of


@dataclass(frozen=True)
class DatasetFacts:
    """What a record says about its dataset."""

    name: str
    k: Literal[1, 3, 5] = 1
    filtered: bool = False
    is_published_split: bool = False
    has_new_words: bool = False  # val or test has an attribute or an object that no training pair has
    unseen_in_training: int | None = None


@dataclass(frozen=True)
class Images:
    """The images of a dataset, and the way in which an experiment reads them."""

    dataset: Dataset
    viewing: Viewing
    banks: Mapping[str, Bank]  # by split; the images of a split without a bank are decoded at each use


@dataclass(frozen=True)
class Inputs:
    """Everything that an experiment takes from outside its method. It comes from a dataset or from a saved model."""

    facts: DatasetFacts
    vocabulary: Vocabulary
    content: Content  # the digests of the split, the backbone, the word vectors and the transform file
    origin: Origin
    images: Images | None = None  # a saved model can predict without its dataset
    banked_block: str | None = None
    image_probe: Mapping[str, list[float]] = field(default_factory=dict)


InputSource = Callable[[Plugin, Settings, Needs], Inputs]


@dataclass(frozen=True)
class Annotations:
    """What a command adds to an experiment's records. None of it changes what is trained."""

    seeds: int = 1
    variant: str | None = None
    cell: Mapping[str, object] = field(default_factory=dict)  # the values of the settings that a grid varies
    marks: Mapping[str, Any] = field(default_factory=dict)  # the marks that cannot be derived from the settings
    continues: Run | None = None  # the same experiment, stored with the id of an earlier record format


@dataclass(frozen=True)
class ExperimentSpec:
    """Everything that defines one experiment, except the seed. Use `resolve` to construct it."""

    model_spec: ModelSpec  # the plugin, the settings, and the shapes of the inputs
    inputs: Inputs
    processes: int = 1
    parent: Run | None = None  # the experiment whose weights this one starts from, or rescores
    is_rescored: bool = False
    annotations: Annotations = field(default_factory=Annotations)
    run: Run = field(init=False)  # the header of the experiment's records, from which its id is computed

    def __post_init__(self) -> None:
        # The header is stored, because a Ray worker must be able to report a failure without importing the method.
        object.__setattr__(self, "run", _header(self))

    @property
    def settings(self) -> Settings:
        return self.model_spec.settings

    @property
    def is_scored_as_built(self) -> bool:
        """Whether the method is scored with its initial weights, without training and without a parent."""
        return self.settings.train.epochs == 0 and not self.settings.train.init_from

    @property
    def reads_training_images(self) -> bool:
        return self.run.marks.trained and not self.is_rescored and self.settings.train.epochs > 0

    @property
    def origin(self) -> Origin:
        return replace(self.inputs.origin, files={file.name: str(file.path) for file in self.model_spec.side_files})

    @property
    def dataset(self) -> Dataset:
        return self._images.dataset

    @property
    def viewing(self) -> Viewing:
        return self._images.viewing

    @property
    def banks(self) -> Mapping[str, Bank]:
        return self._images.banks

    @property
    def _images(self) -> Images:
        assert self.inputs.images is not None, "this experiment was resolved without its dataset"
        return self.inputs.images

    @property
    def title(self) -> str:
        """The experiment's name in messages, such as "compcos (variant) on shapes"."""
        details = [self.run.variant] if self.run.variant else []
        details += [f"{key}={value}" for key, value in self.annotations.cell.items()]
        variant = f" ({', '.join(details)})" if details else ""
        world = f" in the {self.settings.protocol.world} world" if self.is_rescored else ""
        return f"{self.run.method}{variant} on {self.run.dataset}{world}"

    def header(self, seed: int) -> Run:
        """Returns the header of one seed's record."""
        return self.run.model_copy(update={"seed": seed})

    def annotated(self, **annotations: Any) -> Self:
        """Returns a copy with these fields of `Annotations` replaced."""
        return replace(self, annotations=replace(self.annotations, **annotations))

    def marked(self, **marks: object) -> Self:
        """Returns a copy whose records also get these marks."""
        return self.annotated(marks={**self.annotations.marks, **marks})

    def with_memory_savings(self, savings: Mapping[str, Any]) -> Self:
        """Returns the same experiment with these train settings, which save memory and are not in its id."""
        return replace(self, model_spec=self.model_spec.with_memory_savings(savings)) if savings else self

    def without_test(self) -> Self:
        """Returns a copy without the test images, so that a hyperparameter search cannot read them."""
        split = self.dataset.split
        rows = np.concatenate([split.rows("train"), split.rows("val")])
        dataset = replace(self.dataset, split=split.take(rows), keys=self.dataset.keys[rows])
        banks = {split_name: bank for split_name, bank in self.banks.items() if split_name != "test"}
        return replace(self, inputs=replace(self.inputs, images=Images(dataset, self.viewing, banks)))


def _header(experiment: ExperimentSpec) -> Run:
    model_spec = experiment.model_spec
    parent = experiment.parent
    annotations = experiment.annotations
    if parent and experiment.is_rescored:
        run = rescored(parent, model_spec.settings, model_spec.plugin, model_spec.needs)
    else:
        run = _trained_header(experiment)
    if annotations.continues:
        run = under_stored_id(run, annotations.continues)
    run = run.model_copy(update={"seed": 0, "seeds": annotations.seeds, "variant": annotations.variant})
    run = run.marked(**annotations.marks)
    if parent:
        run = run.model_copy(update={"parent": parent_of(run, parent)}).inheriting(parent.marks)
    return run


def _has_data_files(model_spec: ModelSpec) -> bool:
    """Returns whether the method declares a data file or has one beside its code. It could hold trained weights."""
    has_own = any(not name.endswith((".py", ".md")) for name in model_spec.plugin.snapshot.digests)
    return has_own or any(file.digest for file in model_spec.side_files)


def _trained_header(experiment: ExperimentSpec) -> Run:
    plugin = experiment.model_spec.plugin
    needs = experiment.model_spec.needs
    facts = experiment.inputs.facts
    protocol = experiment.settings.protocol
    owns_a_tower = needs.image_tower or needs.text_tower
    has_no_words = plugin.load().closed_vocabulary or (protocol.words == ("random",) and not needs.text)
    return Run(
        format=FORMAT,
        method=plugin.name,
        dataset=facts.name,
        seed=0,
        seeds=1,
        built_in=plugin.built_in,
        **declared(experiment.settings, plugin, experiment.inputs.content),
        k=facts.k,
        filtered=facts.filtered,
        published_split=facts.is_published_split,
        processes=experiment.processes,
        marks=Marks(
            heldout_names=needs.heldout and protocol.world == "closed",
            adapted=owns_a_tower,
            trained_elsewhere=experiment.is_scored_as_built and _has_data_files(experiment.model_spec),
            closed_vocabulary=has_no_words and facts.has_new_words,
            unseen_in_training=facts.unseen_in_training,
            # What a method trains in its own tower is known only when it has been built.
            backbone_trained=None if owns_a_tower and not protocol.finetune else float(protocol.finetune),
            **input_marks(needs),
        ),
    )
