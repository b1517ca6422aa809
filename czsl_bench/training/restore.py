"""Brings a finished run back: its model alone, or with the dataset that it was trained on."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from czsl_bench import registry
from czsl_bench.data.backbones import Backbone, load_backbone
from czsl_bench.errors import UserError
from czsl_bench.machine import usable_cores
from czsl_bench.plugins import Plugin
from czsl_bench.results.layout import Origin, SeedFolder
from czsl_bench.results.records import Record
from czsl_bench.settings import Settings
from czsl_bench.training import checkpoints
from czsl_bench.training.experiment import Blueprint, Experiment, Learner
from czsl_bench.training.judge import Judge
from czsl_bench.training.planner import BankProgress, Planner
from czsl_bench.training.ranks import Allotment, Rank, prepared_process
from czsl_bench.validation import validated


@dataclass(frozen=True)
class Moved:
    """Where the dataset and the method's file are now, if not where the run had them."""

    data: str | None = None
    method: str | None = None


class Finished:
    def __init__(self, folder: SeedFolder, record: Record, moved: Moved, world: str | None = None) -> None:
        if record.marks.imported:
            raise UserError(f"{record.method} was imported as scores, so there is no model to use.")
        self.folder, self.record = folder, record
        origin = Origin.of(record, folder.path.parent)
        self.origin = Origin(moved.data or origin.dataset, moved.method or origin.method, origin.backbone)
        self.weights, vocabulary = checkpoints.load_model(folder.model)
        values = record.settings.model_dump()
        values["protocol"] |= {"backbone": origin.backbone, "world": world or record.settings.protocol.world}
        self.blueprint = Blueprint(self._plugin(), validated(Settings, values, str(folder.result)), vocabulary)

    def _plugin(self) -> Plugin:
        record = self.record
        cure = f"Give the file as it was to --method-file; a loose file's copy is kept in {self.folder.path.parent}."
        try:
            plugin = Plugin.read(registry.method_entries(self.origin.method)[-1])
        except UserError as error:
            raise UserError(f"{error} {cure}") from None
        if plugin.load().version != record.method_version or not (
            record.built_in or plugin.source == record.content.source
        ):
            raise UserError(f"The method {record.method} has changed since this run. {cure}")
        return plugin

    def learner(self, device: torch.device) -> Learner:
        learner = self.blueprint.build(self.record.seed, device)
        try:
            learner.load_state_dict(self.weights)
        except RuntimeError as error:
            raise UserError(
                f"The weights of {self.record.method} do not fit it as it is now built: {error}\n"
                "What depends on the world must be a buffer with persistent=False."
            ) from None
        with torch.no_grad():
            learner.eval().method.options()
        return learner

    def check_backbone(self, weights: str) -> None:
        if weights != self.record.content.backbone:
            raise UserError(f"{self.origin.backbone} does not have the weights that this run had. Restore them.")

    def frozen_backbone(self, device: torch.device) -> Backbone | None:
        protocol = self.blueprint.settings.protocol
        if protocol.finetune:
            return None
        backbone = load_backbone(protocol.backbone, protocol.backbone_precision)
        self.check_backbone(backbone.digest())
        return backbone.to(device)

    def experiment(self, planner: Planner, show: BankProgress) -> Experiment:
        """With banks for val and test. Training images, if any are wanted, are decoded without augmentation."""
        try:
            dataset, protocol = planner.dataset(self.origin.dataset)[1], self.blueprint.settings.protocol
        except UserError as error:
            raise UserError(f"{error}\nIf the dataset has moved, give its place to --data.") from None
        if dataset.fingerprint != self.record.content.split:
            raise UserError(f"{self.origin.dataset} is not the split that this run had. Give that one to --data.")
        self.check_backbone(planner.extractor(protocol).weights)
        protocol = protocol.model_copy(update={"views": 0})
        blueprint = dataclasses.replace(
            self.blueprint, settings=self.blueprint.settings.model_copy(update={"protocol": protocol})
        )
        banks = {part: bank for part, bank in planner.banks(dataset, protocol).items() if part != "train"}
        experiment = Experiment(blueprint, dataset, banks, self.record, self.origin)
        planner.fill_banks([experiment], show)
        return experiment

    @contextmanager
    def judge(self, planner: Planner, show: BankProgress) -> Iterator[Judge]:
        experiment = self.experiment(planner, show)
        allotment = Allotment(threads=self.record.hardware.get("threads", 1), gpus=float(torch.cuda.is_available()))
        with prepared_process(allotment), ThreadPoolExecutor(usable_cores()) as pool, torch.no_grad():
            rank = Rank(allotment)
            yield Judge(experiment, self.learner(rank.device), rank, pool)
