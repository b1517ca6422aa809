"""Trains one seed in the current process, alone or as one of the ranks that a launcher has started."""

import bdb
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from czsl_bench.errors import UserError, list_names
from czsl_bench.launch.external import ExternalLaunch
from czsl_bench.launch.gpus import usable
from czsl_bench.launch.isolation.imports import import_for_training
from czsl_bench.launch.jobs import claimed, require_lockable, set_aside_if_damaged
from czsl_bench.launch.process import prepared_process
from czsl_bench.launch.resources import room_on_gpu, too_large
from czsl_bench.model.module import Model
from czsl_bench.records.formats import Failure
from czsl_bench.records.io import write_run
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.sweeps.banking import bytes_to_bank, fill_banks, wanted_banks
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.planned import PlannedExperiment
from czsl_bench.sweeps.progress import ProgressDisplay
from czsl_bench.sweeps.runner import announce
from czsl_bench.sweeps.stale import set_aside_stale_records
from czsl_bench.training.callbacks import EpochLineCallback
from czsl_bench.training.seed import train_on_rank

log = logging.getLogger(__name__)


def only_experiment(plan: Plan) -> PlannedExperiment:
    """Returns the plan's one experiment. Raises UserError if the command names several."""
    if plan.refused:
        raise UserError("\n".join(plan.refused))
    experiments = plan.without_added_parents()
    if len(experiments) > 1:
        raise UserError(
            f"`train` trains one seed of one experiment, but this names "
            f"{list_names([planned.experiment.title for planned in experiments])}. "
            "Choose with --method, --dataset and --variant, or use `czsl-bench run`."
        )
    experiments[0].require_finished_parent()
    return experiments[0]


class InProcessSeed:
    """The training of one seed. Every rank runs this code, but only the first holds the lock and writes files."""

    def __init__(self, plan: Plan, seed: int, launch: ExternalLaunch, resources: TrialResources) -> None:
        self.plan = plan
        self.planned = only_experiment(plan)
        self.wanted_seed = seed
        self.launch = launch
        self.resources = resources
        self.precision = self.planned.experiment.settings.train.precision
        if self.precision == "fp16" and not resources.uses_gpu:
            raise UserError("train.precision = 'fp16' needs a GPU. On CPUs, use 'bf16' or 'fp32'.")

    @property
    def seed(self) -> int:
        """The seed that is trained. A method without trainable parameters has only seed 0."""
        return self.wanted_seed if self.planned.experiment.run.marks.trained else 0

    @property
    def folder(self) -> SeedFolder:
        return self.planned.folders[self.seed]

    def train(self, trackers: tuple[str, ...] = ()) -> SeedFolder:
        """Trains the seed, and returns its folder. A method's error is raised unchanged, for the debugger."""
        if not self.planned.is_done(self.seed):
            require_lockable(self.plan.paths)
            if self.launch.index == 0:
                self.planned.take_probe()  # the probe forks, so it must come before CUDA starts
            if self.resources.gpus and self.planned.experiment.model_spec.loads_backbone:
                self._fit_the_gpu()
        with self.launch.joined(self.resources):
            with self._prepared():
                self.rank = Rank(self.resources, self.precision)
            if len(set(self.rank.gather((self.planned.experiment.run.identity(), self.wanted_seed)))) > 1:
                raise UserError("The ranks differ in their code, data, settings or seed. Give every node the same.")
            if self.rank.index == 0:
                set_aside_stale_records([self.planned])
            if self.rank.gather(self.folder.result.exists())[0]:
                log.info("This seed is already done. To train it again, `czsl-bench remove` it or set paths.runs.")
                return self.folder
            self._fill_banks()
            self.trackers = trackers
            with self._prepared():
                self.built = [self._build()]  # training pops the model from this list, so that it can free it later
                if self.seed != self.wanted_seed:
                    log.info("This method has nothing to train, so it has only seed 0.")
                if self.rank.index == 0:
                    self._lead()
                elif self.rank.gather(False)[0]:
                    self._work()
            self.rank.gather(None)  # no rank ends before the record is written
        return self.folder

    def _fit_the_gpu(self) -> None:
        """Chooses the memory savings. A step that seems too large is still tried, as the estimate may be too high."""
        room = room_on_gpu(min(gpu.memory for gpu in usable()))
        self.planned.fit_into(room)
        found = self.planned.memory_estimate
        if found.memory > room.size:
            log.warning(too_large(self.planned.experiment.title, found.memory, room.size, "GPU memory", found.fix))

    @contextmanager
    def _prepared(self) -> Iterator[None]:
        with prepared_process(self.resources, keep_launcher=self.launch.processes > 1):
            self.planned.experiment.model_spec.plugin.watch_opened_files()
            import_for_training(self.planned.experiment.model_spec.plugin)
            yield

    def _build(self) -> Model:
        spec = self.planned.experiment.model_spec.with_memory_savings(self.planned.memory_estimate.savings)
        if spec.loads_backbone:
            self.plan.workspace.extractor(spec.settings.protocol).unload()
        model = spec.build(self.seed, self.rank.device)
        if not model.trains:
            self.planned.runs_once()
        return model

    def _fill_banks(self) -> None:
        if any(self.rank.gather(bytes_to_bank(wanted_banks([self.planned.experiment], ("train",))))):
            with self._prepared():
                self._build()  # a method with nothing to train needs no bank of training images
        threads = torch.get_num_threads()
        torch.set_num_threads(self.launch.cores)
        with ProgressDisplay() as display:
            show = display.bank if self.rank.index == 0 else lambda *_: None
            team = self.rank if self.rank.count > 1 else None
            fill_banks(self.plan.workspace, [self.planned.experiment], show, [self.rank.device], team)
        torch.set_num_threads(threads)

    def _lead(self) -> None:
        """Locks the seed's folder on the first rank, tells the other ranks whether to train, and trains."""
        announce(self.plan, self.planned)
        with claimed(self.folder, wait=True) as unfinished:
            if unfinished and (warning := set_aside_if_damaged(self.folder)):
                log.warning(warning)
            if self.rank.gather(unfinished)[0]:
                self.folder.failure.unlink(missing_ok=True)
                self._work()

    def _work(self) -> None:
        experiment = self.planned.experiment
        try:
            train_on_rank(self.planned.job(self.seed, self.trackers), self.rank, self.built.pop, [EpochLineCallback()])
        except bdb.BdbQuit:
            raise
        except (Exception, SystemExit) as error:
            # The first rank to fail has the cause: the others only lose their connection to it.
            if not (self.folder.failure.exists() or self.folder.result.exists()):
                cause = experiment.model_spec.plugin.explain(error)
                with suppress(OSError):
                    write_run(Failure(**experiment.header(self.seed).header(), error=cause), self.folder.path)
            if isinstance(error, SystemExit):
                raise RuntimeError("The method ended the process before its seed was done.") from error
            raise
