"""Computes a probe in a child process, so that it cannot disturb the command or stop in a debugger."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from czsl_bench import system
from czsl_bench.experiments.probe import compute_probe
from czsl_bench.experiments.spec import ExperimentSpec
from czsl_bench.launch.isolation.child_process import Child
from czsl_bench.launch.isolation.global_state import restoring_globals
from czsl_bench.launch.isolation.imports import import_for_training
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor
from czsl_bench.launch.process import prepared_process
from czsl_bench.records.probes import Probe
from czsl_bench.runtime.rank import TrialResources

_SECONDS_FOR_AN_OPERATION = 60


def probe_in_child(experiment: ExperimentSpec, timeout: float, start_method: str | None = None) -> Probe | str | None:
    """Returns the probe, or the method's error message. Returns None if the process was killed from outside."""
    probes: list[Probe] = []

    def receive(probe: Probe | None) -> None:
        if probe:
            probes.append(probe)
        else:  # the method has been built, and from now on each operation sends a heartbeat
            supervisor.timeout = min(timeout, _SECONDS_FOR_AN_OPERATION)

    start_method = start_method or system.START_METHOD
    supervisor = Supervisor(experiment.model_spec.plugin.explain, timeout, Path(os.devnull), receive, start_method)
    with suppress(ProcessLost):
        return supervisor.run(functools.partial(_probe, experiment)) or probes[0]
    return None


def probe_in_new_python(experiment: ExperimentSpec, timeout: float) -> Probe | str | None:
    """Works like `probe_in_child`, but in a new interpreter with another hash seed, so sets have another order."""
    with restoring_globals():
        os.environ["PYTHONHASHSEED"] = "1" if os.environ.get("PYTHONHASHSEED") == "0" else "0"
        return probe_in_child(experiment, timeout, start_method="spawn")


def _probe(experiment: ExperimentSpec, child: Child) -> None:
    with prepared_process(TrialResources()):
        import_for_training(experiment.model_spec.plugin)
        child.send(compute_probe(experiment, on_built=lambda: child.send(None)))
