"""Points names at the experiments that a command runs. Only `run` and `train` do this, when they start to work."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from czsl_bench.records.experiment_names import Pointer, SuiteRun, move_names
from czsl_bench.sweeps.plan import Plan, Request
from czsl_bench.sweeps.planned import PlannedExperiment
from czsl_bench.sweeps.suite_file import as_key


def write_names(plan: Plan) -> None:
    """Stores the names of the plan's experiments.

    A parent that the command only needs gets no name, and neither does an experiment that was refused.
    """
    running = plan.identities()
    ids = defaultdict[tuple[str, str, str], dict[str, None]](dict)
    suite_runs = []
    for planned in plan.asked_for:
        run, request = planned.experiment.run, plan.requests[planned]
        if run.identity() not in running:
            continue
        if not run.marks.rescored:  # a rescored experiment has the names of the one that it rescores
            for name in _names_of(plan, planned, request):
                ids[name, run.method, run.dataset][run.identity()] = None
        if plan.spec.suite.path:
            suite_runs.append(_suite_run(plan, planned, request))
    pointers = [
        Pointer(name=name, method=method, dataset=dataset, ids=list(own))
        for (name, method, dataset), own in ids.items()
    ]
    move_names(plan.paths.runs, pointers, suite_runs)


def _names_of(plan: Plan, planned: PlannedExperiment, request: Request) -> Iterator[str]:
    run, spec = planned.experiment.run, plan.spec
    changed = (
        _from_command_line(plan, planned)
        or request.cell.for_run(run.method, run.dataset)
        or spec.suite.changes(request.variant, run.method, run.dataset)
    )
    # With train.init_from set to its own method, each repeat of the command would otherwise add another stage.
    continues_itself = run.parent is not None and run.parent.method == run.method
    if not changed and not continues_itself:
        yield run.method
    yield from filter(None, [request.variant, spec.name])


def _from_command_line(plan: Plan, planned: PlannedExperiment) -> dict[str, Any]:
    run = planned.experiment.run
    return plan.spec.config.sources[-1].for_run(run.method, run.dataset)


def _suite_run(plan: Plan, planned: PlannedExperiment, request: Request) -> SuiteRun:
    run, spec = planned.experiment.run, plan.spec
    return SuiteRun(
        suite=spec.suite.name,
        method=run.method,
        variant=request.variant,
        dataset=run.dataset,
        cell=as_key(request.cell_values),
        settings=spec.suite.settings_digest(request.variant, run.method, run.dataset),
        rescored=run.marks.rescored,
        id=run.identity(),
        parent=run.parent.id if run.parent and run.marks.rescored else "",
        dataset_as_given=request.dataset,
        seeds=spec.seeds if spec.only_seeds is None else 0,
        options={key: str(value) for key, value in _from_command_line(plan, planned).items()},
    )
