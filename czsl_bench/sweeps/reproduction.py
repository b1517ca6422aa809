"""Trains a stored experiment again from its record, and says what has changed since."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from czsl_bench.config.precedence import UserSettings
from czsl_bench.config.settings import Settings
from czsl_bench.config.validation import flatten, nest, validated
from czsl_bench.config.values import renamed
from czsl_bench.errors import UserError, list_names
from czsl_bench.experiments.resolve import resolve
from czsl_bench.experiments.sources import FromDataset
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.launch import gpus
from czsl_bench.launch.external import ExternalLaunch
from czsl_bench.launch.jobs import run_seed
from czsl_bench.plugins import opened_files, registry
from czsl_bench.records import migrations
from czsl_bench.records.formats import Record
from czsl_bench.records.identity import stored
from czsl_bench.records.io import read_run
from czsl_bench.records.kept_source import has_recorded_code, side_file_places, source_of
from czsl_bench.records.layout import Origin, StoredExperiment
from czsl_bench.records.run_argument import Selection
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.in_process import InProcessSeed
from czsl_bench.sweeps.parents import stored_parent
from czsl_bench.sweeps.plan import Plan, SweepSpec
from czsl_bench.sweeps.planned import PlannedExperiment
from czsl_bench.sweeps.progress import ProgressDisplay
from czsl_bench.sweeps.runner import announce
from czsl_bench.version import __version__


@dataclass(frozen=True)
class Original:
    """The stored experiment that is reproduced."""

    records: list[Record]
    stored: StoredExperiment

    @classmethod
    def of(cls, selection: Selection) -> "Original":
        finished = selection.finished()
        records = [record for _, record in finished]
        if records[0].marks.imported:
            raise UserError(f"{records[0].method} was imported as scores, so there is nothing to train again.")
        if records[0].marks.rescored:
            raise UserError(
                "This experiment was rescored. Reproduce the one that was trained, with --output, and rescore that."
            )
        first, folder = records[0], finished[0][0].parent
        # A record that was copied out alone has no experiment's folder above it.
        experiment_folder = folder.parent if folder.name.startswith("seed-") else folder
        return cls(records, StoredExperiment(first, experiment_folder, [file.parent for file, _ in finished]))


class Inputs:
    """The code, data and settings from which a stored experiment would be trained today.

    Finding them runs none of a plugin's code. The settings come only from the record and from --set, and not from
    cards, presets or bench.toml.
    """

    def __init__(self, original: Original, config: UserSettings, data: str | None, method_file: str | None) -> None:
        self.original = original
        self.record = original.records[0]
        self.config = config
        self.workspace = Workspace(config.paths)
        self.origin = Origin.of(self.record, original.stored.folder)
        self.dataset = data or self.origin.dataset
        try:
            self.workspace.dataset(self.dataset)
        except UserError as error:
            raise UserError(f"{error}\nGive the place of the dataset {self.record.dataset} to --data.") from None
        skipped = [folder.resolve() for _, folder in UserSettings.load().paths]
        self.plugin = source_of(original.stored, method_file, skipped)
        self.places, self.lost = side_file_places(original.stored, self.plugin.snapshot.root)

    def values(self, places: Mapping[str, str]) -> dict[str, Any]:
        """Returns the settings to train with. `places` gives today's path of each side file."""
        values = self.record.settings.model_dump()
        values["protocol"] |= {"backbone": self.origin.backbone, "words": self._words()}
        values["method"] = renamed(values["method"], places)
        given = self.config.sources[-1].for_run(self.record.method, self.record.dataset)
        if self.record.content.augment and "protocol.augment" not in given:
            values["protocol"]["augment"] = self._transform_file(values["protocol"]["augment"])
        return values | given

    def _transform_file(self, name: str) -> str:
        """Returns the path of the transform file. The file is code, so only the user may say where it is."""
        configured = str(self.config.sources[0].values.get("protocol.augment"))
        if Path(configured).name != name:
            raise UserError(f"The augmentation was the file {name}. Give it with --set protocol.augment=FILE.")
        return configured

    def _words(self) -> Sequence[str]:
        """Finds the word vectors' files at their original paths or in bench.toml. A record has only their names."""
        configured = self.config.sources[0].values.get("protocol.words", [])
        paths = [*([configured] if isinstance(configured, str) else configured), *self.origin.words]
        places = {Path(path).name: path for path in paths if Path(path).expanduser().is_file()}
        return [places.get(name, name) for name in self.record.settings.protocol.words]

    def differences(self) -> dict[str, str]:
        """Returns, for each topic, how it differs from the record. An empty text means that it is unchanged."""
        then = self.record
        _, dataset = self.workspace.dataset(self.dataset)
        settings = validated(Settings, nest(self.values({})), "Settings")
        now = FromDataset(self.workspace, self.dataset).content(settings.protocol)
        data = _changes({"k": then.k}, {"k": dataset.k})
        if then.content.split != now.split:
            data.insert(0, f"another split, or other images, in {self.dataset}")
        shown = stored(settings)
        backbone = ""
        if then.content.backbone != now.backbone:
            backbone = f"{shown.protocol.backbone} has other weights"
        elif then.content.backbone_config not in ("", now.backbone_config):
            backbone = f"{shown.protocol.backbone} has another configuration, text projection or tokenizer"
        values = [flatten(each.model_dump(exclude={"preset"})) for each in (then.settings, shown)]
        transform = ["the transform file has other code"] if then.content.augment != now.augment else []
        return {
            "data": "; ".join(data),
            "weights": backbone,
            "words": "other word vectors" if then.content.words != now.words else "",
            "source": "; ".join(self._source_differences([*dataset.split.attrs, *dataset.split.objs])),
            "settings": "; ".join(_changes(*values) + transform),
            "libraries": "; ".join(_changes(then.versions, {name: _version(name) for name in then.versions})),
        }

    def _source_differences(self, names: Sequence[str]) -> Iterator[str]:
        then = self.record
        plugin = self.plugin
        if not (then.built_in and plugin.built_in):
            if then.built_in or not has_recorded_code(plugin, self.original.stored):
                yield f"{plugin.home} is not the code that the run had"
        elif then.marks.outdated or migrations.scoring_settings(then, plugin, names) is None:
            yield f"version was {then.method_version}, is {plugin.load().version}"
        elif then.content.source != plugin.source:
            yield "the built-in method was edited, but has the same version"
        reads = self.original.stored.reads() or then.reads
        if unlike := self.lost + opened_files.changed(reads, plugin.snapshot.root):
            yield f"what it read has changed or gone: {list_names(unlike)}"


class Reproduction(Plan):
    """A plan whose one experiment comes from a record."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        record = inputs.record
        seeds = [each.seed for each in inputs.original.records]
        spec = SweepSpec(
            [record.method], [inputs.dataset], inputs.config, max(seeds) + 1, record.processes, only_seeds=seeds
        )
        super().__init__(spec, workspace=inputs.workspace)

    def _asked_for(self) -> Iterator[PlannedExperiment]:
        record, plugin = self.inputs.record, self.inputs.plugin
        plugin.watch_opened_files()
        self._load(plugin)
        values = self.inputs.values(self.inputs.places)
        parent = parent_folders = None
        if init_from := values.get("train.init_from", record.settings.train.get("init_from")):
            beside_the_original = self.inputs.original.stored.folder.absolute().parent
            parent, parent_folders = stored_parent(beside_the_original, str(init_from), record.dataset)
        source = FromDataset(self.workspace, self.inputs.dataset)
        experiment = resolve(plugin, source, values, record.processes, parent)
        experiment = experiment.annotated(seeds=self.spec.seeds, variant=record.variant)
        planned = self.planned(registry.Entry(plugin.name, plugin.path), experiment, parent_folders=parent_folders)
        planned.mark(tuned=record.marks.tuned, changed=record.marks.changed)
        if not record.marks.trained:
            planned.runs_once()
        yield planned

    def train(self, record: Record) -> Record:
        """Trains one seed with the record's kind of device and number of threads, because these affect rounding."""
        planned, processes = self.experiments[0], record.processes
        launch = ExternalLaunch(0, processes, processes)
        resources = launch.resources(record.hardware.get("threads"), cpu=record.hardware.get("device") == "cpu")
        if processes == 1:
            return read_run(Record, InProcessSeed(self, record.seed, launch, resources).train().result)
        with ProgressDisplay() as display:
            own = [gpus.first_device()] if resources.gpus else []
            fill_banks(self.workspace, [planned.experiment], display.bank, own, in_child=bool(own))
        announce(self, planned)
        folder = planned.folders[record.seed]
        if error := run_seed(replace(planned.job(record.seed), wait=True), resources).get("error"):
            raise UserError(f"Seed {record.seed} failed.\n{error}")
        return read_run(Record, folder.result)


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{key} was {value}, is {now.get(key)}" for key, value in then.items() if now.get(key) != value]


def _version(library: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        own = {"python": platform.python_version(), "czsl-bench": __version__}
        return own.get(library) or metadata.version(library)
    return "absent"


def hardware_differences(then: Record, now: Record) -> str:
    """Describes how the device, the CPU and the number of threads differ between two records."""
    compared = {key: value for key, value in then.hardware.items() if key in ("device", "cpu", "threads")}
    return "; ".join(_changes(compared, now.hardware))


def metric_differences(then: Record, now: Record) -> dict[str, float]:
    """Returns the new value minus the old one, in points, for every metric that both records have."""
    before, after = (flatten(record.metrics.model_dump()) for record in (then, now))
    return {key.replace(".", "_", 1): after[key] - value for key, value in before.items() if key in after}
