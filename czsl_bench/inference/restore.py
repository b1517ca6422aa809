"""Brings a finished run back: its model alone, or with the dataset that it was trained on."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from czsl_bench.config.settings import Settings
from czsl_bench.config.validation import validated
from czsl_bench.errors import UserError
from czsl_bench.features.backbones import load_backbone
from czsl_bench.features.backbones.base import Backbone
from czsl_bench.features.inputs import feature_kinds
from czsl_bench.launch.process import prepared_process
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records import migrations
from czsl_bench.records.formats import Record
from czsl_bench.records.layout import Origin, SeedFolder, StoredRow
from czsl_bench.records.sources import recorded_plugin
from czsl_bench.sweeps.planner import BankProgress, Planner
from czsl_bench.system import usable_cores
from czsl_bench.training import checkpoints
from czsl_bench.training.evaluator import Evaluator
from czsl_bench.training.experiment import Experiment
from czsl_bench.training.model import Model, ModelSpec
from czsl_bench.training.rank import Rank, TrialResources


@dataclass(frozen=True)
class PathOverrides:
    """Where the dataset and the method's file are now, if not where the run had them."""

    data: str | None = None
    method: str | None = None


class TrainedRun:
    def __init__(self, folder: SeedFolder, record: Record, moved: PathOverrides, world: str | None = None) -> None:
        if record.marks.imported:
            raise UserError(f"{record.method} was imported as scores, so there is no model to use.")
        self.folder, self.record = folder, record
        origin = Origin.of(record, folder.path.parent)
        self.origin = dataclasses.replace(
            origin, dataset=moved.data or origin.dataset, method=moved.method or origin.method
        )
        self.weights, vocabulary = checkpoints.load_model(folder.model)
        values = migrations.settings_of(record)
        values["protocol"] |= {"backbone": origin.backbone, "world": world or record.settings.protocol.world}
        self.model_spec = ModelSpec(
            self._plugin([*vocabulary.attrs, *vocabulary.objs]),
            validated(Settings, values, str(folder.result)),
            vocabulary,
        )

    def _plugin(self, names: list[str]) -> Plugin:
        plugin = recorded_plugin(StoredRow(self.record, self.folder.path.parent), self.origin.method)
        if plugin.load().version_for(names) != migrations.scoring_version(self.record):
            raise UserError(
                f"The method {self.record.method} has another version than in this run. "
                "Give it as it was to --method-file."
            )
        return plugin

    def model(self, device: torch.device) -> Model:
        model = self.model_spec.build(self.record.seed, device)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError(
                f"The weights of {self.record.method} do not fit it as it is now built: {error}\n"
                "What depends on the world must be a buffer with persistent=False."
            ) from None
        with torch.no_grad():
            model.eval().method.options()
        return model

    def check_backbone(self, weights: str) -> None:
        if weights != self.record.content.backbone:
            raise UserError(f"{self.origin.backbone} does not have the weights that this run had. Restore them.")

    def frozen_backbone(self, device: torch.device) -> Backbone | None:
        protocol = self.model_spec.settings.protocol
        if protocol.finetune:
            return None
        backbone = load_backbone(protocol.backbone, protocol.backbone_precision)
        self.check_backbone(backbone.digest())
        return backbone.to(device) if feature_kinds(self.model_spec.needs) else None

    def experiment(self, planner: Planner, show: BankProgress) -> Experiment:
        """With banks for val and test. Training images, if any are wanted, are decoded without augmentation."""
        try:
            dataset, protocol = planner.dataset(self.origin.dataset)[1], self.model_spec.settings.protocol
        except UserError as error:
            raise UserError(f"{error}\nIf the dataset has moved, give its place to --data.") from None
        if dataset.fingerprint != self.record.content.split:
            raise UserError(f"{self.origin.dataset} is not the split that this run had. Give that one to --data.")
        self.check_backbone(planner.extractor(protocol).weights)
        protocol = protocol.model_copy(update={"views": 0})
        model_spec = dataclasses.replace(
            self.model_spec, settings=self.model_spec.settings.model_copy(update={"protocol": protocol})
        )
        banks = {part: bank for part, bank in planner.banks(dataset, model_spec).items() if part != "train"}
        experiment = Experiment(model_spec, dataset, banks, self.record, self.origin)
        planner.fill_banks([experiment], show)
        return experiment

    @contextmanager
    def evaluator(self, planner: Planner, show: BankProgress) -> Iterator[Evaluator]:
        experiment = self.experiment(planner, show)
        resources = TrialResources(
            threads=self.record.hardware.get("threads", 1), gpus=float(torch.cuda.is_available())
        )
        with prepared_process(resources), ThreadPoolExecutor(usable_cores()) as pool, torch.no_grad():
            rank = Rank(resources)
            yield Evaluator(experiment, self.model(rank.device), rank, pool)
