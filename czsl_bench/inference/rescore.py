"""Evaluates a finished run in the other world."""

import time

from czsl_bench.errors import UserError
from czsl_bench.features.inputs import input_marks
from czsl_bench.inference.restore import RestoreOptions, TrainedRun
from czsl_bench.records import migrations
from czsl_bench.records.formats import FORMAT, Record, Run
from czsl_bench.records.io import read_run, reads_of
from czsl_bench.records.layout import RunsFolder, SeedFolder
from czsl_bench.records.results import write_result
from czsl_bench.sweeps.banking import BankProgress
from czsl_bench.sweeps.workspace import Workspace
from czsl_bench.training import checkpoints
from czsl_bench.training.seed import environment_info


def rescore(
    folder: SeedFolder, record: Record, moved: RestoreOptions, workspace: Workspace, show: BankProgress
) -> Record:
    if record.marks.rescored:
        raise UserError(f"{folder.path} is itself rescored. The run that it came from has the other world's figures.")
    started, header = time.perf_counter(), Run(**record.header()).model_dump()
    world = header["settings"]["protocol"]["world"] = "open" if record.settings.protocol.world == "closed" else "closed"
    trained = TrainedRun(folder, record, moved, world)
    header["marks"]["rescored"] = True
    header["marks"]["heldout_names"] |= world == "closed" and trained.model_spec.needs.heldout
    header["method_version"], header["parent_version"] = trained.model_spec.plugin.versions()
    header["settings"]["method"] |= migrations.scoring_settings(record, trained.model_spec.plugin, ()) or {}
    header["content"]["code"] = "" if record.built_in else trained.model_spec.plugin.source
    run = Run.model_validate({**header, "format": FORMAT}).marked(**input_marks(trained.model_spec.needs))
    target = RunsFolder(workspace.paths.runs).seed(run, run.seed)
    with target.lock():
        if target.result.exists():
            return read_run(Record, target.result)
        with trained.evaluator(workspace, show) as evaluator:
            option, summaries = evaluator.evaluate_final()
        vocabulary = trained.model_spec.vocabulary
        trained.origin.save(target.path.parent)
        trained.model_spec.plugin.keep(target.path.parent)
        checkpoints.save_model(target.model, trained.weights, vocabulary)
        return write_result(
            target,
            run,
            summaries,
            (vocabulary.attrs, vocabulary.objs),
            epoch=record.epoch,
            option=option,
            stream=record.stream,
            reads=reads_of(record, folder.path),
            **environment_info(evaluator.rank, {"total": time.perf_counter() - started}),
        )
