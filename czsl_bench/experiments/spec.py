"""An experiment is one method with one set of settings on one dataset: all that a worker needs for any seed."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from czsl_bench.config.settings import Settings
from czsl_bench.data.dataset import Dataset
from czsl_bench.features.bank import Bank
from czsl_bench.features.viewing import Viewing
from czsl_bench.model.building import ModelSpec
from czsl_bench.records.formats import Run
from czsl_bench.records.layout import Origin


@dataclass(frozen=True)
class Experiment:
    model_spec: ModelSpec
    dataset: Dataset
    banks: Mapping[str, Bank]  # by part; a part without one is decoded at each use
    run: Run  # the header of its records
    origin: Origin
    viewing: Viewing
    trackers: tuple[str, ...] = ()
    cell: Mapping[str, object] = dataclasses.field(default_factory=dict)  # its settings in a grid
    first_weights: Mapping[int, Path] = dataclasses.field(default_factory=dict)  # by seed, under train.init_from

    @property
    def settings(self) -> Settings:
        return self.model_spec.settings

    @property
    def title(self) -> str:
        told = ", ".join(filter(None, [self.run.variant, *(f"{key}={value}" for key, value in self.cell.items())]))
        variant = f" ({told})" if told else ""
        world = f" in the {self.settings.protocol.world} world" if self.run.marks.rescored else ""
        return f"{self.run.method}{variant} on {self.run.dataset}{world}"

    def header(self, seed: int) -> Run:
        return self.run.model_copy(update={"seed": seed})

    def without_test(self) -> "Experiment":
        rows = np.concatenate([self.dataset.split.rows("train"), self.dataset.split.rows("val")])
        dataset = dataclasses.replace(self.dataset, split=self.dataset.split.take(rows), keys=self.dataset.keys[rows])
        banks = {part: bank for part, bank in self.banks.items() if part != "test"}
        return dataclasses.replace(self, dataset=dataset, banks=banks)
