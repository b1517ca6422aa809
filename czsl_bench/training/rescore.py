"""Judges a finished run in the other world."""

import time

from czsl_bench.errors import UserError
from czsl_bench.results.findings import write_result
from czsl_bench.results.layout import RunsFolder, SeedFolder
from czsl_bench.results.records import Record, Run, read_run
from czsl_bench.training import checkpoints
from czsl_bench.training.planner import BankProgress, Planner
from czsl_bench.training.restore import Finished, Moved
from czsl_bench.training.seed import circumstances


def rescore(folder: SeedFolder, record: Record, moved: Moved, planner: Planner, show: BankProgress) -> Record:
    if record.marks.rescored:
        raise UserError(f"{folder.path} is itself rescored. The run that it came from has the other world's figures.")
    started, header = time.perf_counter(), Run(**record.header()).model_dump()
    world = header["settings"]["protocol"]["world"] = "open" if record.settings.protocol.world == "closed" else "closed"
    finished = Finished(folder, record, moved, world)
    header["marks"]["rescored"] = True
    header["marks"]["heldout_names"] |= world == "closed" and finished.blueprint.needs.heldout
    run = Run.model_validate(header)
    target = RunsFolder(planner.paths.runs).seed(run, run.seed)
    with target.lock():
        if target.result.exists():
            return read_run(Record, target.result)
        with finished.judge(planner, show) as judge:
            option, summaries = judge.verdict()
        vocabulary = finished.blueprint.vocabulary
        finished.origin.save(target.path.parent)
        checkpoints.save_model(target.model, finished.weights, vocabulary)
        return write_result(
            target,
            run,
            summaries,
            (vocabulary.attrs, vocabulary.objs),
            epoch=record.epoch,
            option=option,
            stream=record.stream,
            **circumstances(judge.rank, {"total": time.perf_counter() - started}),
        )
