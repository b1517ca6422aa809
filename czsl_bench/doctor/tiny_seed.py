"""Trains one tiny seed on the CPU and on each GPU at the same time, and compares their losses."""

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
from czsl_bench.launch.isolation.child_process import Child
from czsl_bench.launch.isolation.supervisor import ProcessLost, Supervisor
from czsl_bench.records.formats import Record
from czsl_bench.records.io import read_run
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps.in_process import InProcessSeed
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec

_SUITE = Path(__file__).with_suffix(".toml")
_TOLERANCE = 2e-3
_STALL_SECONDS = 60
_REPORT = "Report this, with the output of `czsl-bench doctor --json`."


class _Outcome(NamedTuple):
    losses: tuple[float, ...] = ()
    seconds: float = 0.0
    error: str | None = None


def seed_findings() -> Iterator[Finding]:
    """Yields a finding for each device: whether the seed trained, and whether its losses match those on the CPU."""
    devices = ["CPU", *(f"GPU {index}" for index in range(len(gpus.survey().gpus)))]
    outcomes: dict[int, _Outcome] = {}
    supervisor = Supervisor(repr, _STALL_SECONDS, Path(os.devnull), outcomes.update)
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
        fix = f"Check whether another job is using the device. If not: {_REPORT}"
        return Finding(subject, f"failed: {outcome.error}", fix, fault=True)
    found = f"trained in {outcome.seconds:.0f} s"
    if not (on_cpu and on_cpu.losses):
        return Finding(subject, found)
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(outcome.losses, on_cpu.losses, strict=True))
    if gap <= _TOLERANCE:
        return Finding(subject, f"{found}; its losses match the CPU's within {gap:.0e}")
    return Finding(subject, f"{found}, but its losses differ by {gap:.1%} from the CPU's", _REPORT, fault=True)


def _train(scratch: Path, child: Child) -> None:
    """Trains on the CPU in child 0, and on a GPU in the others.

    Each child works in an empty folder, so that the user's files have no effect.
    """
    folder = scratch / str(child.index)
    folder.mkdir()
    os.chdir(folder)
    started = time.perf_counter()
    on_gpu = child.index > 0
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
