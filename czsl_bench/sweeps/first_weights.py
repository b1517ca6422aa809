"""train.init_from: the finished row from which an experiment's seeds start."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from czsl_bench.config.settings import Settings
from czsl_bench.errors import UserError, some
from czsl_bench.experiments.spec import Experiment
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.selection import Selection, select


@dataclass(frozen=True)
class FirstRow:
    selection: Selection

    @classmethod
    def find(cls, runs: Path, wanted: str, dataset: str) -> "FirstRow":
        """A method's name still means its first stage once a second stage of the same method exists."""
        try:
            return cls(select(runs, wanted, dataset, None, True, lambda run: not run.settings.train.get("init_from")))
        except UserError as error:
            raise UserError(f"train.init_from: {error}") from None

    def named_by_id(self, settings: Settings) -> Settings:
        train = settings.train.model_copy(update={"init_from": self.selection.row.identity})
        return settings.model_copy(update={"train": train})

    def given_to(self, experiment: Experiment, pending: list[int]) -> Experiment:
        first, run, called = self.selection.row.run, experiment.run, f"train.init_from = {self.selection.row.identity}"
        if first.content.split != run.content.split:
            raise UserError(f"{called} was trained on another split, whose training images may be test images here.")
        theirs, ours = (each.conditions().get("shots", math.inf) for each in (first, run))
        if theirs > ours:
            raise UserError(f"{called} was trained on more images than protocol.shots = {ours} allows.")
        if first.marks.imported:
            raise UserError(f"{called} was imported as scores, so it has no model.")
        models = {record.seed: SeedFolder(file.parent).model.absolute() for file, record in self.selection.finished()}
        if lacking := [seed for seed in pending if seed not in models]:
            raise UserError(f"{called} has not finished seed {some(lacking)}. Train that first, or lower --seeds.")
        run = run.marked(heldout_names=run.marks.heldout_names or first.marks.heldout_names)
        return replace(experiment, run=run, first_weights=models)
