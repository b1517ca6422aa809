"""A job: one seed of an experiment, with what this command adds to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.records.probes import Probe
from czsl_bench.records.seed_folder import SeedFolder


@dataclass(frozen=True)
class Job:
    experiment: ExperimentSpec
    seed: int
    folder: SeedFolder
    parent: SeedFolder | None = None  # the same seed of the experiment's parent
    probe: Probe | None = None
    trackers: tuple[str, ...] = ()
    savings: Mapping[str, Any] = field(default_factory=dict)  # train settings that trade time for memory
    wait: bool = False  # whether to wait for another command that is training this seed

    @property
    def title(self) -> str:
        return f"{self.experiment.title}, seed {self.seed}"
