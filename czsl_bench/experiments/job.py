"""A job is the unit of work that a command runs: one seed of one experiment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.records.probes import Probe
from czsl_bench.records.seed_folder import SeedFolder


@dataclass(frozen=True)
class Job:
    """One seed of an experiment, with its folder and the options of the command that runs it."""

    experiment: ExperimentSpec
    seed: int
    folder: SeedFolder
    parent: SeedFolder | None = None  # the folder of the same seed of the parent experiment
    probe: Probe | None = None
    trackers: tuple[str, ...] = ()
    savings: Mapping[str, Any] = field(default_factory=dict)  # train settings that save memory but take more time
    wait: bool = False  # whether to wait for another command that is training this seed

    @property
    def title(self) -> str:
        return f"{self.experiment.title}, seed {self.seed}"
