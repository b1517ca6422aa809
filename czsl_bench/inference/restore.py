"""Brings a finished run back: its model alone, or with the dataset that it was trained on."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from czsl_bench.config.settings import OTHER_WORLD, Settings
from czsl_bench.config.validation import validated
from czsl_bench.config.values import renamed
from czsl_bench.errors import UserError, some
from czsl_bench.experiments.spec import Experiment
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.features.backbones import backbone_of
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.inputs import feature_kinds
from czsl_bench.launch import gpus
from czsl_bench.launch.process import prepared_process
from czsl_bench.model import checkpoints
from czsl_bench.model.building import ModelSpec
from czsl_bench.model.module import Model
from czsl_bench.records import migrations
from czsl_bench.records.formats import Record
from czsl_bench.records.io import reads_of
from czsl_bench.records.kept_source import Accepts, is_the_rows, require_trust, side_file_places, source_of
from czsl_bench.records.layout import Origin, StoredRow
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import LoneRank, Rank, TrialResources
from czsl_bench.scoring.evaluator import Evaluator
from czsl_bench.sweeps.banking import BankProgress, fill_banks
from czsl_bench.system import usable_cores


@dataclass(frozen=True)
class RestoreOptions:
    """Where the dataset and the method's file are now, if not where the run had them; and whose code may run."""

    data: str | None = None
    method: str | None = None
    accepts: Accepts = lambda _: False  # asked of source that the user has neither trained nor named


class TrainedRun:
    def __init__(self, folder: SeedFolder, record: Record, moved: RestoreOptions, other_world: bool = False) -> None:
        if record.marks.imported:
            raise UserError(f"{record.method} was imported as scores, so there is no model to use.")
        self.folder, self.record = folder, record
        row = StoredRow(record, folder.path.parent)
        origin = Origin.of(record, row.folder)
        self.origin = dataclasses.replace(origin, dataset=moved.data or origin.dataset)
        self.weights, vocabulary = checkpoints.load_model(folder.model)
        plugin = source_of(row, moved.method, [row.folder.resolve().parents[1]])
        if not is_the_rows(plugin, row):
            raise UserError(f"{plugin.home} is not the code that this run had. Give that to --method-file.")
        if not moved.method:
            require_trust(plugin, moved.accepts)
        plugin = dataclasses.replace(plugin, expected=reads_of(record, folder.path), row=row.folder)
        method = migrations.scoring_settings(record, plugin, [*vocabulary.attrs, *vocabulary.objs])
        if method is None:
            raise UserError(
                f"The method {record.method} has another version than in this run. Install the release that the record "
                "names, or give the method as it was to --method-file."
            )
        places, lost = side_file_places(row, plugin.snapshot.root)
        if lost:
            raise UserError(f"{record.method} needs {some(lost)} as the run had it. Put that in the working folder.")
        values = record.settings.model_dump() | {"method": renamed(method, places)}
        values["protocol"]["backbone"] = origin.backbone
        if other_world:
            values["protocol"]["world"] = OTHER_WORLD[record.settings.protocol.world]
            values["method"] |= migrations.for_the_other_world(record, plugin)
        self.model_spec = ModelSpec(plugin, validated(Settings, values, str(folder.result)), vocabulary)

    def model(self, device: torch.device) -> Model:
        return self.model_spec.restored(self.record.seed, device, self.weights)

    def check_backbone(self, weights: str) -> None:
        if weights != self.record.content.backbone:
            raise UserError(f"{self.origin.backbone} does not have the weights that this run had. Restore them.")

    def frozen_backbone(self, device: torch.device) -> Backbone | None:
        protocol = self.model_spec.settings.protocol
        if protocol.finetune:
            return None
        backbone = backbone_of(protocol)
        self.check_backbone(backbone.digest())
        return backbone.to(device) if feature_kinds(self.model_spec.needs) else None

    def experiment(self, workspace: Workspace, show: BankProgress) -> Experiment:
        """With banks for val and test. Training images, if any are wanted, are decoded without augmentation."""
        try:
            dataset, protocol = workspace.dataset(self.origin.dataset)[1], self.model_spec.settings.protocol
        except UserError as error:
            raise UserError(f"{error}\nIf the dataset has moved, give its place to --data.") from None
        if dataset.fingerprint != self.record.content.split:
            raise UserError(f"{self.origin.dataset} is not the split that this run had. Give that one to --data.")
        self.check_backbone(workspace.extractor(protocol).weights)
        protocol = protocol.model_copy(update={"views": 0})
        model_spec = dataclasses.replace(
            self.model_spec, settings=self.model_spec.settings.model_copy(update={"protocol": protocol})
        )
        model_spec = workspace.with_banked_block(model_spec)
        banks = {part: bank for part, bank in workspace.banks(dataset, model_spec).items() if part != "train"}
        experiment = Experiment(model_spec, dataset, banks, self.record, self.origin, workspace.viewing(protocol))
        fill_banks(workspace, [experiment], show, [gpus.first_device()])
        return experiment

    @contextmanager
    def prepared(self) -> Iterator[Rank]:
        """Sets this process up to compute as the run's own did, on a GPU if there is one."""
        resources = TrialResources(threads=self.record.hardware.get("threads", 1), gpus=float(bool(gpus.usable())))
        with prepared_process(resources), torch.no_grad():
            yield LoneRank(resources)

    @contextmanager
    def evaluator(self, workspace: Workspace, show: BankProgress) -> Iterator[Evaluator]:
        experiment = self.experiment(workspace, show)
        with self.prepared() as rank, ThreadPoolExecutor(usable_cores()) as pool:
            yield Evaluator(experiment, self.model(rank.device), rank, pool)
