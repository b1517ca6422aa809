"""Measures what the safety checks cost in a warm trial, including the check of the saved model."""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from benchmarks.common import PHOTO_SETTINGS, report
from czsl_bench.data import images
from czsl_bench.experiments.job import Job
from czsl_bench.features.bank import Bank
from czsl_bench.launch.process import prepared_process
from czsl_bench.model import checkpoints
from czsl_bench.model.building import ModelSpec
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.scoring import blockwise, rules
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec
from czsl_bench.training import loader
from czsl_bench.training.method_state import MethodState
from czsl_bench.training.seed import train_seed

# These settings are the worst case: the rest of the trial is cheap, and val is evaluated after every epoch.
_SETTINGS = {"protocol.backbone": "tiny", "protocol.words": "random", "protocol.image_size": 64, "protocol.views": 2}
_SETTINGS |= {"preset": "shapes", "train.epochs": 3, "paths.cache": "cache"}
_CASES = [
    ("compcos", "with its open world's options", {"protocol.world": "open"}),
    ("labelembed-plus", "closed world", {}),
    ("attrop", "open world", {"protocol.world": "open"}),
    ("compcos", "fresh views", {"protocol.views": "fresh", "train.epochs": 1}),
]
_GUARDS = [(loader, "_copy_of"), (blockwise, "copies"), (images, "content_key"), (Bank, "hold")]


# This gives an upper bound, because even without checks a seed builds its model once and copies its best weights.
_CHECKS = [(rules, name) for name in ("changed_state", "dependent_scores", "frozen_checksums")]
_CHECKS += [(checkpoints, "snapshot"), (checkpoints, "load_model"), (ModelSpec, "build"), (MethodState, "changes")]


def _seconds(guards, work):
    """Returns the CPU seconds inside the guards, and in total.

    Comparing trials with and without guards would not work, because the noise is larger than the difference.
    """
    within = []

    def timing(function):
        def timed(*arguments):
            started = time.thread_time()
            result = function(*arguments)
            within.append(time.thread_time() - started)
            return result

        return timed

    with ExitStack() as stack:
        for owner, name in guards:
            stack.enter_context(mock.patch.object(owner, name, timing(getattr(owner, name))))
        started = time.process_time()
        work()
        return sum(within), time.process_time() - started


def _warm_seed(method, photos, settings, guards):
    plan = Plan(make_sweep_spec([method], [photos], settings, 1))
    experiment = plan.experiments[0].experiment
    fill_banks(plan.workspace, [experiment], lambda *_: None)

    def seed():
        with tempfile.TemporaryDirectory() as folder:
            train_seed(Job(experiment, 0, SeedFolder(Path(folder))), TrialResources())

    with prepared_process(TrialResources()):
        seed()
        within, whole = _seconds(guards, seed)
    return f"{within / whole:.1%} of {whole:.2f} s"


def guards(photos):
    for method, case, settings in _CASES:
        report(
            f"The guards in a warm {method} trial, {case}", _warm_seed(method, photos, _SETTINGS | settings, _GUARDS)
        )


def saved_model(photos):
    settings = PHOTO_SETTINGS | {"protocol.views": 1, "train.epochs": 30}
    report("The saved model's checks in a warm 30-epoch CompCos seed", _warm_seed("compcos", photos, settings, _CHECKS))
