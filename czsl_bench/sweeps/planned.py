"""One experiment of a plan, with the folders of its seeds and what is left to do for them."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from czsl_bench.errors import UserError, list_names
from czsl_bench.experiments.job import Job
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.launch.child_probe import probe_in_child
from czsl_bench.launch.isolation.supervisor import STALL_TIMEOUT
from czsl_bench.launch.memory import MemoryEstimate, Room, estimate_memory
from czsl_bench.plugins import registry
from czsl_bench.records.layout import StoredExperiment
from czsl_bench.records.lineage import is_outdated
from czsl_bench.records.probes import Probe
from czsl_bench.records.seed_folder import SeedFolder

log = logging.getLogger(__name__)


@dataclass(eq=False)
class PlannedExperiment:
    """An experiment together with the state of its seeds in the runs folder."""

    experiment: ExperimentSpec
    entry: registry.Entry
    stored: StoredExperiment
    folders: list[SeedFolder]  # by seed
    only_seeds: Collection[int] | None = None  # if the command does not want every seed
    parent: "PlannedExperiment | None" = None  # if the same plan has the experiment's parent
    parent_folders: Mapping[int, SeedFolder] = field(default_factory=dict)  # by seed
    memory_estimate: MemoryEstimate = field(default_factory=MemoryEstimate)
    probe: Probe | None = None
    has_been_probed: bool = False

    @property
    def stage(self) -> int:
        """The number of experiments in the plan that must finish before this one can start."""
        return self.parent.stage + 1 if self.parent else 0

    def pending(self) -> list[int]:
        """Returns the seeds that the command wants and that are not done."""
        wanted = [seed for seed in range(len(self.folders)) if self.only_seeds is None or seed in self.only_seeds]
        return [seed for seed in wanted if not self.is_done(seed)]

    def is_done(self, seed: int) -> bool:
        """Returns whether the seed has a record that is not outdated."""
        folder = self.folders[seed]
        return folder.is_done() and not self.waits_for_parent(seed) and not self.has_outdated_parent(folder)

    def waits_for_parent(self, seed: int) -> bool:
        """Returns whether this plan must first train the same seed of the parent."""
        return self.parent is not None and not (seed < len(self.parent.folders) and self.parent.is_done(seed))

    def has_outdated_parent(self, folder: SeedFolder) -> bool:
        """Returns whether the seed in this folder was derived from weights that its parent no longer has."""
        if not self.parent_folders or not (record := folder.record()):
            return False
        same_seed = self.parent_folders[record.seed].record() if record.seed in self.parent_folders else None
        parents = [same_seed] if same_seed else [each.record() for each in self.parent_folders.values()]
        return is_outdated(record, [parent for parent in parents if parent])

    def require_finished_parent(self) -> None:
        """Raises UserError if the parent has not finished a seed that this experiment must start from."""
        lacking = [
            seed
            for seed in self.pending()
            if self.waits_for_parent(seed) or seed not in self.parent_folders or not self.parent_folders[seed].is_done()
        ]
        if self.experiment.parent and lacking:
            parent = self.experiment.parent
            raise UserError(
                f"{self.experiment.title} starts from {parent.method} ({parent.identity()}), which has not finished "
                f"seed {list_names(lacking)}. Train that first, or ask for fewer seeds."
            )

    def job(self, seed: int, trackers: tuple[str, ...] = ()) -> Job:
        """Returns everything that a worker needs to train one seed."""
        parent = self.parent_folders.get(seed)
        savings = self.memory_estimate.savings
        return Job(self.experiment, seed, self.folders[seed], parent, self.probe, trackers, savings)

    def take_probe(self, timeout: float = STALL_TIMEOUT) -> Probe | str | None:
        """Computes the probe that the new seeds will store. A method's error is left for its seeds to show."""
        if self.has_been_probed:
            return self.probe
        outcome = probe_in_child(self.experiment, timeout)
        self.probe = outcome if isinstance(outcome, Probe) else None
        self.has_been_probed = True
        return outcome

    def fit_into(self, room: Room, timeout: float = STALL_TIMEOUT) -> None:
        """Measures the memory of a training step, and finds the savings that it needs in order to fit."""
        experiment = self.experiment
        scored = max(len(experiment.dataset.split.rows(split)) for split in ("val", "test"))
        found = estimate_memory(experiment.model_spec, experiment.processes, room, timeout, scored)
        self.memory_estimate = found
        if found.savings and found.memory <= room.size:
            taken = " and ".join(f"train.{key} = {json.dumps(value)}" for key, value in found.savings.items())
            log.info(f"To fit in memory, {experiment.title} takes {taken}. That costs only time.")
        if not found.trains:
            self.runs_once()

    def runs_once(self) -> None:
        """Keeps only seed 0, because a method with nothing to train gives the same results for every seed."""
        del self.folders[1:]
        self.only_seeds = None
        self.experiment = self.experiment.annotated(seeds=1).marked(trained=False)

    def mark(self, **marks: object) -> None:
        """Sets some of the experiment's marks."""
        self.experiment = self.experiment.marked(**marks)
