"""Evaluates a finished run in the other world."""

from czsl_bench.errors import UserError
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.inference.restore import RestoreOptions, TrainedRun
from czsl_bench.records.formats import Record
from czsl_bench.records.identity import rescored
from czsl_bench.records.io import read_run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.sweeps.banking import BankProgress
from czsl_bench.training.rescoring import write_rescored


def rescore(
    folder: SeedFolder, record: Record, moved: RestoreOptions, workspace: Workspace, show: BankProgress
) -> Record:
    if record.marks.rescored:
        raise UserError(f"{folder.path} is itself rescored. The run that it came from has the other world's figures.")
    trained = TrainedRun(folder, record, moved, other_world=True)
    spec = trained.model_spec
    run = rescored(record, spec.settings, spec.plugin, spec.needs)
    target = RunsFolder(workspace.paths.runs).seed(run, run.seed)
    with target.lock():
        if not target.result.exists():
            with trained.evaluator(workspace, show) as evaluator:
                trained.origin.save(target.path.parent)
                spec.plugin.keep(target.path.parent)
                write_rescored(evaluator, run, folder, target)
        return read_run(Record, target.result)
