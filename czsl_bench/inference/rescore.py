"""Evaluates a finished seed in the other world."""

from czsl_bench.errors import UserError
from czsl_bench.experiments.continuing import continuing
from czsl_bench.experiments.job import Job
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.inference.restore import RestoreOptions, TrainedRun
from czsl_bench.launch import gpus
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.lineage import is_outdated
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.sweeps.banking import BankProgress, fill_banks
from czsl_bench.training.rescoring import rescore_on_rank


def rescore(
    folder: SeedFolder, record: Record, options: RestoreOptions, workspace: Workspace, show: BankProgress
) -> Record:
    """Scores the seed's model in the other world, unless that is already done, and returns the new record."""
    if record.marks.rescored:
        raise UserError(f"{folder.path} is itself rescored. The run that it came from has the other world's results.")
    trained = TrainedRun(folder, record, options, workspace)
    runs = RunsFolder(workspace.paths.runs)
    experiment = continuing(trained.resolved(other_world=True), list(runs.experiments_of(record.method)), workspace)
    target = runs.seed(experiment.run, record.seed)
    with target.lock():
        if (stored := target.record()) and is_outdated(stored, [record]) and not record.marks.outdated:
            target.set_aside()
        if not target.result.exists():
            fill_banks(workspace, [experiment], show, [gpus.first_device()])
            trained.origin.save(target.path.parent)
            trained.plugin.keep(target.path.parent)
            job = Job(experiment, record.seed, target, folder, trained.probe(experiment))
            with trained.prepared() as rank:
                rescore_on_rank(job, rank)
        return read_run(Record, target.result)
