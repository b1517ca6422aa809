"""Trains one tiny seed on the CPU and on each GPU at once, and compares their losses."""

import functools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from czsl_bench.doctor import Finding
from czsl_bench.launch import gpus
from czsl_bench.launch.external import ExternalLaunch
from czsl_bench.launch.isolation.child import Child
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps.in_process import InProcessSeed
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec

_SUITE = Path(__file__).with_suffix(".toml")
_TOLERANCE = 2e-3
_SECONDS_OF_SILENCE = 60
_REPORT = "Report this, with the output of `czsl-bench doctor --json`."


class _Outcome(NamedTuple):
    losses: tuple[float, ...] = ()
    seconds: float = 0.0
    error: str | None = None


def seed_findings() -> Iterator[Finding]:
    devices, outcomes = ["CPU", *(f"GPU {index}" for index in range(len(gpus.survey().gpus)))], dict[int, _Outcome]()
    supervisor = Supervisor(repr, _SECONDS_OF_SILENCE, Path(os.devnull), outcomes.update)
    with tempfile.TemporaryDirectory(prefix="czsl-doctor-") as scratch:
        try:
            ending = supervisor.run(functools.partial(_train, Path(scratch)), len(devices))
        except ProcessLost as lost:
            ending = str(lost)
    for index, device in enumerate(devices):
        outcome = outcomes.get(index, _Outcome(error=ending))
        yield _compared(f"a seed on {device}", outcome, outcomes.get(0) if index else None)


def _compared(subject: str, outcome: _Outcome, on_cpu: _Outcome | None) -> Finding:
    if outcome.error:
        return Finding(
            subject, f"failed: {outcome.error}", f"See whether another job holds it. If not: {_REPORT}", True
        )
    found = f"trained in {outcome.seconds:.0f} s"
    if not (on_cpu and on_cpu.losses):
        return Finding(subject, found)
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(outcome.losses, on_cpu.losses, strict=True))
    if gap <= _TOLERANCE:
        return Finding(subject, f"{found}; its losses are the CPU's, within {gap:.0e}")
    return Finding(subject, f"{found}, but its losses are {gap:.1%} from the CPU's", _REPORT, True)


def _train(scratch: Path, child: Child) -> None:
    """The first child has the CPU. Each works in an empty folder, so that no file of the user's plays a part."""
    (folder := scratch / str(child.index)).mkdir()
    os.chdir(folder)
    started, on_gpu = time.perf_counter(), child.index > 0
    try:
        with gpus.hidden(not on_gpu):
            if on_gpu:
                torch.cuda.set_device(child.index - 1)
            plan = Plan(make_sweep_spec([], [], {"paths.cache": str(folder)}, suite=_SUITE))
            done = InProcessSeed(plan, 0, ExternalLaunch(), TrialResources(gpus=float(on_gpu))).train()
        losses = [sum(epoch["losses"].values()) for epoch in read_run(Record, done.result).model_dump()["val_curve"]]
        outcome = _Outcome(tuple(losses), time.perf_counter() - started)
    except Exception as error:
        outcome = _Outcome(error=f"{type(error).__name__}: {error}")
    child.send({child.index: outcome})
