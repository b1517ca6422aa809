"""Restores a finished run: its model alone, or together with the dataset that it was trained on."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from czsl_bench.config.values import renamed
from czsl_bench.errors import UserError, list_names
from czsl_bench.experiments.probe import USUAL_CAUSES, compute_probe
from czsl_bench.experiments.resolve import resolve
from czsl_bench.experiments.sources import FromSavedModel
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.features.backbones import backbone_of
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.launch import gpus
from czsl_bench.launch.isolation.imports import import_for_training, import_method
from czsl_bench.launch.process import prepared_process
from czsl_bench.model import checkpoints
from czsl_bench.model.module import Model
from czsl_bench.plugins import opened_files
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records import migrations
from czsl_bench.records.formats import Record
from czsl_bench.records.io import reads_of
from czsl_bench.records.kept_source import Accepts, has_recorded_code, require_trust, side_file_places, source_of
from czsl_bench.records.layout import Origin, StoredExperiment
from czsl_bench.records.probes import Probe
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import LoneRank, Rank, TrialResources
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.sweeps.banking import BankProgress, fill_banks
from czsl_bench.system import usable_cores


@dataclass(frozen=True)
class RestoreOptions:
    """Says where a run's dataset, method and backbone are now, if they have moved, and which source may run."""

    data: str | None = None
    method: str | None = None
    accepts: Accepts = lambda _: False  # it is called for source that the user has neither trained nor named
    backbone: str | None = None  # where the backbone is now


class TrainedRun:
    """A finished seed, with its method's code and its saved model."""

    def __init__(self, folder: SeedFolder, record: Record, options: RestoreOptions, workspace: Workspace) -> None:
        if record.marks.imported:
            raise UserError(f"{record.method} was imported as scores, so there is no model to use.")
        if not folder.model.exists():
            raise UserError(
                f"{folder.model} is missing. If it is from a pack made with --no-weights, ask for the whole pack."
            )
        self.folder = folder
        self.record = record
        self.workspace = workspace
        stored = StoredExperiment(record, folder.path.parent)
        origin = Origin.of(record, stored.folder)
        self.origin = dataclasses.replace(
            origin, dataset=options.data or origin.dataset, backbone=options.backbone or origin.backbone
        )
        self.weights, self.vocabulary = checkpoints.load_model(folder.model)
        self.plugin = _trusted_source(stored, options)
        self._require_same_files()
        import_method(self.plugin)
        self._values = self._recorded_values(stored)
        experiment = self.resolved(with_dataset=False)
        self.model_spec = experiment.model_spec
        workspace.extractor(self.model_spec.settings.protocol).unload()
        self._require_same_probe(experiment)

    def resolved(self, with_dataset: bool = True, other_world: bool = False) -> ExperimentSpec:
        """Returns the seed's experiment or, with `other_world`, the experiment that rescores it."""
        source = FromSavedModel(self.workspace, self.record, self.vocabulary, self.origin, with_dataset)
        if not other_world:
            return resolve(self.plugin, source, self._values)
        method = self._values["method"] | migrations.for_the_other_world(self.record, self.plugin)
        experiment = resolve(self.plugin, source, self._values | {"method": method}, parent=self.record, rescored=True)
        return experiment.annotated(seeds=self.record.seeds, variant=self.record.variant)

    def model(self, device: torch.device) -> Model:
        """Builds the method on this device, and loads the saved weights."""
        return self.model_spec.restored(self.record.seed, device, self.weights)

    def frozen_backbone(self, device: torch.device) -> Backbone | None:
        """Returns the backbone if the method needs its frozen features, and otherwise None."""
        return backbone_of(self.model_spec.settings.protocol).to(device) if self.model_spec.frozen_kinds else None

    def experiment(self, show: BankProgress) -> ExperimentSpec:
        """Returns the seed's experiment, with the banks of val and test filled. It has no augmentation."""
        experiment = self.resolved()
        fill_banks(self.workspace, [experiment], show, [gpus.first_device()])
        return experiment

    @contextmanager
    def prepared(self) -> Iterator[Rank]:
        """Sets this process up to compute as the seed's own process did, on a GPU if there is one."""
        resources = TrialResources(threads=self.record.hardware.get("threads", 1), gpus=float(bool(gpus.usable())))
        with prepared_process(resources, is_users_process=True):
            import_for_training(self.plugin)
            with torch.no_grad():
                yield LoneRank(resources)

    @contextmanager
    def evaluator(self, show: BankProgress) -> Iterator[Evaluator]:
        """Opens an Evaluator of the saved model on the run's dataset."""
        experiment = self.experiment(show)
        with self.prepared() as rank, ThreadPoolExecutor(usable_cores()) as pool:
            yield Evaluator(experiment, self.model(rank.device), rank, pool)

    def _recorded_values(self, stored: StoredExperiment) -> dict[str, Any]:
        """Returns the recorded settings, with the backbone and the side files where this machine has them."""
        record = self.record
        method = migrations.scoring_settings(record, self.plugin, [*self.vocabulary.attrs, *self.vocabulary.objs])
        if method is None:
            raise UserError(
                f"The method {record.method} has another version than in this run. Install the release that the record "
                "names, or give the method as it was to --method-file."
            )
        places, lost = side_file_places(stored, self.plugin.snapshot.root)
        if lost:
            raise UserError(
                f"{record.method} needs {list_names(lost)} as the run had it. Put the unchanged file in the "
                "working folder."
            )
        values = record.settings.model_dump() | {"method": renamed(method, places)}
        values["protocol"]["backbone"] = self.origin.backbone
        return values

    def _require_same_files(self) -> None:
        """Refuses changed files that the method read. A missing file is allowed, as only training may have read it."""
        root = self.plugin.snapshot.root
        reads = reads_of(self.record, self.folder.path)
        present = {name: found for name, found in reads.items() if opened_files.still_exists(name, root)}
        if names := opened_files.changed(present, root):
            raise opened_files.FileChanged(names)

    def _require_same_probe(self, experiment: ExperimentSpec) -> None:
        if self.record.probe is None:
            return
        now = self.probe(experiment)
        if differing := now.differences(self.record.probe):
            unrepeatable = now.differences(self.probe(experiment))
            differing = [name for name in differing if name not in unrepeatable]
        if differing:
            raise UserError(
                f"{experiment.title} does not compute what it did when seed {self.record.seed} was trained. On a "
                f"made-up batch, these have changed: {list_names(differing)}. {USUAL_CAUSES} Undo the change."
            )

    def probe(self, experiment: ExperimentSpec) -> Probe:
        """Computes the experiment's probe now, without the losses."""
        with self.prepared():
            return compute_probe(experiment, with_losses=False)


def _trusted_source(stored: StoredExperiment, options: RestoreOptions) -> Plugin:
    plugin = source_of(stored, options.method, [stored.folder.resolve().parents[1]])
    if not has_recorded_code(plugin, stored):
        raise UserError(f"{plugin.home} is not the code that this run had. Give the run's own source to --method-file.")
    if not options.method:
        require_trust(plugin, options.accepts)
    return dataclasses.replace(plugin, experiment_folder=stored.folder)
